"""Other architectures beside transformers, and other ways of generating beside plain `generate`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers as hf
from contenders import Clock
from tables import print_table, ratio
from turns import SMALL, TEXT, in_turn, run_parts

import graphswitch as gs

MODES = ("eager", "replay")
ARCHITECTURES = ("ibm-granite/granite-3.1-1b-a400m-instruct", "openai-community/gpt2")


def generate(model: Any, ids: torch.Tensor, count: int, **options: Any) -> None:
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None, **options)


def under(mode: str, function: Callable[[], None]) -> Callable[[], None]:
    return gs.inference(mode=mode, strict=True, prefix_cache=False)(function)


def architectures(rounds: int) -> None:
    """In the checkpoint's dtype. Decode runs from the first token to the last."""
    rows = [["over transformers", *MODES]]
    for name in ARCHITECTURES:
        model = hf.AutoModelForCausalLM.from_pretrained(name)
        ids = hf.AutoTokenizer.from_pretrained(name)(TEXT[:4000], return_tensors="pt")["input_ids"]
        for work, (prompt, count) in {"decode": (16, 33), "prefill": (256, 1)}.items():
            times: dict[str, list[float]] = {mode: [] for mode in ("stock", *MODES)}
            for _ in range(rounds + 1):
                for mode, each in times.items():
                    under(mode, partial(generate, model, ids[:, :prompt], count, streamer=(clock := Clock())))()
                    each.append(clock.times[-1] - (clock.times[1] if count > 1 else 0))
            rows.append([f"{name}, {work}", *(ratio(times["stock"][1:], times[mode][1:]) for mode in MODES)])
    print_table(rows)


@torch.no_grad()
def by_hand(model: Any, ids: torch.Tensor, count: int) -> None:
    cache = hf.DynamicCache()
    for _ in range(count):
        ids = model(ids, past_key_values=cache).logits[:, -1:].argmax(-1)


def in_threads(mode: str, model: Any, ids: torch.Tensor, count: int, **options: Any) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda row: under(mode, partial(generate, model, ids.roll(row), count, **options))(), range(8)))


def functions(rounds: int) -> None:
    """Whole calls, with 16 tokens in and 64 out; 32 for beams."""
    import peft

    model, other = (hf.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.bfloat16) for _ in range(2))
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(other, lora).eval()
    ids = hf.AutoTokenizer.from_pretrained(SMALL)(TEXT[:400], return_tensors="pt")["input_ids"][:, :16]
    beams = partial(generate, model, ids, 32, num_beams=4)
    runs = {"stock beams": under("stock", beams)}
    for mode in MODES:
        runs[f"{mode} plain"] = under(mode, partial(generate, model, ids, 64))
        runs[f"{mode} loop"] = under(mode, partial(by_hand, model, ids, 64))
        runs[f"{mode} lora"] = under(mode, partial(generate, adapted, ids, 64))
        runs[f"{mode} beams"] = under(mode, beams)
        runs[f"{mode} threads"] = partial(in_threads, mode, model, ids, 64)
        runs[f"{mode} processed"] = partial(in_threads, mode, model, ids, 64, logits_processor=[lambda _, x: x])
    times = {name: each[1:] for name, each in in_turn(runs, rounds + 1).items()}

    def row(label: str, name: str, peer: str | None = None, work: int = 1) -> list[str]:
        return [label, *(ratio([work * t for t in times[peer or f"{m} plain"]], times[f"{m} {name}"]) for m in MODES)]

    print_table(
        [
            ["tokens/s", *MODES],
            row("a hand-written cached loop, over `generate`", "loop"),
            row("unmerged rank-8 LoRA on every linear layer, over the plain model", "lora"),
            row("4 beams, over transformers' 4 beams", "beams", "stock beams"),
            row("8 threads, over one", "threads", work=8),
            row("8 threads with a logits processor each, over one with none", "processed", work=8),
        ]
    )


if __name__ == "__main__":
    run_parts(__doc__, architectures, functions)

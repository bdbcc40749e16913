"""Other architectures beside transformers, and other ways of generating beside plain `generate`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers as hf
from command_line import run_parts
from inputs import SMALL_MODEL, TEXT
from tables import print_table, ratio
from timing import Clock, interleave, time_interleaved

import graphswitch as gs

MODES = ("eager", "replay")
THREADS = 8
ARCHITECTURES = ("ibm-granite/granite-3.1-1b-a400m-instruct", "openai-community/gpt2")


def generate(model: Any, ids: torch.Tensor, count: int, **options: Any) -> None:
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None, **options)


def under(mode: str, function: Callable[[], None]) -> Callable[[], None]:
    return gs.inference(mode=mode, strict=True, prefix_cache=False)(function)


def seconds_for(mode: str, model: Any, ids: torch.Tensor, count: int) -> float:
    """From the first token to the last, or from the call if there is only one."""
    clock = Clock()
    under(mode, partial(generate, model, ids, count, streamer=clock))()
    _, *tokens = clock.times  # a streamer is given the prompt first
    return tokens[-1] - tokens[0] if count > 1 else tokens[0]


def architectures(rounds: int) -> None:
    """In the checkpoint's dtype."""
    rows = [["over transformers", *MODES]]
    for name in ARCHITECTURES:
        model = hf.AutoModelForCausalLM.from_pretrained(name)
        ids = hf.AutoTokenizer.from_pretrained(name)(TEXT[:4000], return_tensors="pt")["input_ids"]
        for work, (prompt, count) in {"decode": (16, 33), "prefill": (256, 1)}.items():
            runs = {mode: partial(seconds_for, mode, model, ids[:, :prompt], count) for mode in ("stock", *MODES)}
            times = interleave(runs, rounds, warm_up=1)
            rows.append([f"{name}, {work}", *(ratio(times["stock"], times[mode]) for mode in MODES)])
    print_table(rows)


def in_threads(mode: str, model: Any, ids: torch.Tensor, count: int, **options: Any) -> None:
    def call(thread: int) -> None:
        under(mode, partial(generate, model, ids.roll(thread), count, **options))()

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(call, range(THREADS)))


def functions(rounds: int) -> None:
    """Whole calls, with 16 tokens in and 64 out; 32 for beams."""
    import peft

    model, other = (hf.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.bfloat16) for _ in range(2))
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(other, lora).eval()
    ids = hf.AutoTokenizer.from_pretrained(SMALL_MODEL)(TEXT[:400], return_tensors="pt")["input_ids"][:, :16]
    beams = partial(generate, model, ids, 32, num_beams=4)
    runs = {"stock beams": under("stock", beams)}
    for mode in MODES:
        runs[f"{mode} plain"] = under(mode, partial(generate, model, ids, 64))
        runs[f"{mode} lora"] = under(mode, partial(generate, adapted, ids, 64))
        runs[f"{mode} beams"] = under(mode, beams)
        runs[f"{mode} threads"] = partial(in_threads, mode, model, ids, 64)
        runs[f"{mode} processed"] = partial(in_threads, mode, model, ids, 64, logits_processor=[lambda _, x: x])
    times = time_interleaved(runs, rounds, warm_up=1)

    def row(label: str, name: str, baseline: str | None = None, calls: int = 1) -> list[str]:
        """The run makes `calls` times as many calls as the baseline, which by default is plain `generate`."""
        cells = [label]
        for mode in MODES:
            baseline_times = [calls * seconds for seconds in times[baseline or f"{mode} plain"]]
            cells.append(ratio(baseline_times, times[f"{mode} {name}"]))
        return cells

    print_table(
        [
            ["tokens/s", *MODES],
            row("unmerged rank-8 LoRA on every linear layer, over the plain model", "lora"),
            row("4 beams, over transformers' 4 beams", "beams", baseline="stock beams"),
            row("8 threads, over one", "threads", calls=THREADS),
            row("8 threads with a logits processor each, over one with none", "processed", calls=THREADS),
        ]
    )


if __name__ == "__main__":
    run_parts(__doc__, architectures, functions)

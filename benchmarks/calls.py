"""What a call costs besides its arithmetic: short calls, loops, adapters, the command's start, and many rows."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers as hf
from command_line import run_parts
from corners import import_llama
from inputs import LARGER_MODEL, LARGEST_MODEL, SMALL_MODEL
from tables import print_table, ratio
from timing import Clock, interleave, seconds_of, time_interleaved
from transformers.utils.hub import cached_file
from uses import generate

import graphswitch as gs

STEPS = 16
switched, undrafted = gs.inference(strict=True), gs.inference(strict=True, speculate=False)


def loaded(name: str = SMALL_MODEL) -> Any:
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)


@torch.no_grad()
def by_hand(model: Any, ids: torch.Tensor, count: int) -> None:
    cache = hf.DynamicCache()
    for _ in range(count):
        ids = model(ids, past_key_values=cache).logits[:, -1:].argmax(-1)


def short(rounds: int) -> None:
    """Each call has a scope of its own. A decode step and the loop's rival have no drafts."""

    def decode_step() -> float:
        clock = Clock()
        undrafted(generate)(model, ids, 5, streamer=clock)
        return (clock.times[-1] - clock.times[1]) / 4

    rows = [
        ["model", "a decode step, ms", "`generate` for one token, in steps", "a direct call", "a loop over `generate`"]
    ]
    ways: list[Callable[..., None]] = [generate, by_hand]
    for name, repeats in ((SMALL_MODEL, 3), (LARGER_MODEL, 2), (LARGEST_MODEL, 1)):
        model, ids = loaded(name), torch.tensor([[504]])
        timers: dict[str, Callable[[], float]] = {"step": decode_step}
        timers |= {way.__name__: partial(seconds_of, partial(switched(way), model, ids, 1)) for way in ways}
        times = interleave(timers, 4 * repeats * rounds, warm_up=6)
        step, *others = map(median, times.values())
        runs: dict[str, Callable[[], object]] = {
            "generate": partial(undrafted(generate), model, ids, repeats * STEPS),
            "loop": partial(switched(by_hand), model, ids, repeats * STEPS),
        }
        loop = ratio(*time_interleaved(runs, repeats * rounds, warm_up=1).values())
        rows.append([name.split("/")[-1], f"{1000 * step:.1f}", *(f"{each / step:.2f}" for each in others), loop])
    print_table(rows)


def adapters(rounds: int) -> None:
    import peft

    def with_adapters(*names: str) -> None:
        for name in names:
            model.set_adapter(name)
            with gs.mode(strict=True, speculate=False) as scope:
                generate(model, torch.arange(504, 520)[None], 2 * STEPS)
            captures.append(scope.report.captures)

    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model: Any = peft.get_peft_model(loaded(), lora, "x").eval()
    model.add_adapter("y", lora)
    captures: list[int] = []
    with_adapters(*"xyxy")
    captures.clear()
    runs: dict[str, Callable[[], object]] = {names: partial(with_adapters, *names) for names in ("xx", "yx")}
    speed = ratio(*time_interleaved(runs, 2 * rounds).values())
    print_table([["adapters", "speed over one", "new captures"], ["two in turn", speed, str(sum(captures))]])


def start(rounds: int) -> None:
    """By name, a part of the time is the Hub's. The first round leaves bytecode, as an installed package has."""

    def command(model: str) -> None:
        words = "graphswitch", "generate", "Hello", "--model", model, "--max-new-tokens", "1"
        subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True)

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    models = {"from a folder": str(Path(cached_file(SMALL_MODEL, "config.json") or "").parent), "by name": SMALL_MODEL}
    runs: dict[str, Callable[[], object]] = {label: partial(command, model) for label, model in models.items()}
    times = time_interleaved(runs | {"import": import_llama}, rounds, warm_up=1)
    rows = [[label, f"{median(times[label]):.2f}", ratio(times[label], times["import"])] for label in models]
    print_table([["`graphswitch generate` for one token", "seconds", "over importing transformers' Llama"], *rows])


def scaling(rounds: int) -> None:
    """The model is tiny, so nearly all of the time is Python's."""

    def prompts(rows: int) -> torch.Tensor:
        return torch.randint(3, 500, (rows, 12))

    def on_engine(rows: int, new_tokens: int) -> None:
        engine.generate(prompts(rows).tolist(), gs.SamplingParams(new_tokens, ignore_eos=True))

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model("llama", vocab_size=512, max_position_embeddings=8192, pad_token_id=0, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    ways: dict[str, Callable[[int, int], object]] = {
        "the decorator": lambda rows, count: gs.inference(strict=True)(generate)(model, prompts(rows), count),
        "direct calls": lambda rows, count: gs.inference(strict=True)(by_hand)(model, prompts(rows), count),
        "an engine": on_engine,
    }
    table = [["time on a tiny model", "6,400 rows over 640", "2,000 new tokens over 200"]]
    with gs.Engine(model) as engine:
        for name, way in ways.items():
            table.append([name])
            for few, many in (((640, 8), (6400, 8)), ((1, 200), (1, 2000))):
                times = time_interleaved({"few": partial(way, *few), "many": partial(way, *many)}, rounds, warm_up=1)
                table[-1].append(f"{ratio(times['many'], times['few'])}; {median(times['many']):.2f} s")
    print_table(table)


if __name__ == "__main__":
    run_parts(__doc__, short, adapters, start, scaling)

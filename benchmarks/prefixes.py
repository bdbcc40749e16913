"""Prefix reuse under the decorator: what it saves, what it costs where nothing is shared, and the memory that stays."""

import itertools
import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers as hf
from command_line import run_parts
from inputs import SMALL_MODEL
from memory import resident
from tables import print_table, ratio
from timing import time_interleaved

import graphswitch as gs

_seeds = itertools.count()


def unique_prompt(length: int) -> list[int]:
    draw = random.Random(next(_seeds))
    return [draw.randrange(100, 40_000) for _ in range(length)]


def generate(model: Any, prompt: list[int], count: int, prefix_cache: bool = True, **options: Any) -> int:
    """In the default mode. Returns how many tokens were reused."""
    with gs.mode(strict=True, prefix_cache=prefix_cache) as scope:
        model.generate(torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None, pad_token_id=0, **options)
    return scope.report.reused_tokens


def load() -> Any:
    model = hf.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.bfloat16)
    generate(model, unique_prompt(300), 2)
    return model


def shared(rounds: int) -> None:
    """Whole calls for one token."""

    def cold(**options: Any) -> None:
        generate(model, unique_prompt(1560), 1, **options)

    def again() -> None:
        if generate(model, document + unique_prompt(24), 1) != len(document):
            raise SystemExit("the document was not reused")

    model, document = load(), unique_prompt(1536)
    generate(model, document + unique_prompt(24), 1)
    runs: dict[str, Callable[[], object]] = {
        "cold": cold,
        "1,536 of them shared with an earlier call": again,
        "cold, for 4 returned sequences": partial(cold, do_sample=True, num_return_sequences=4),
        "cold, for 4 beams": partial(cold, num_beams=4),
    }
    times = time_interleaved(runs, rounds)
    rows = [["the first token after 1,560", "seconds", "speed over cold"]]
    for label, own in times.items():
        rows.append([label, f"{median(own):.3f}", "1" if label == "cold" else ratio(times["cold"], own)])
    print_table(rows)


def unshared(rounds: int) -> None:
    def call(length: int, count: int, prefix_cache: bool) -> None:
        generate(model, unique_prompt(length), count, prefix_cache)

    model = load()
    rows = [["nothing shared", "time with reuse on, over off"]]
    for length, count in ((64, 16), (384, 1)):
        runs: dict[str, Callable[[], object]] = {
            "on": partial(call, length, count, True),
            "off": partial(call, length, count, False),
        }
        times = time_interleaved(runs, 10 * rounds)
        rows.append([f"{length} tokens in, {count} out", ratio(times["on"], times["off"])])
    print_table(rows)


def memory(rounds: int) -> None:
    """The prompts differ after their first block, which they share so that each is kept."""
    model = load()
    rows = [["calls", "resident MB", "idle MB", "seconds"]]
    start = time.perf_counter()
    first_block = unique_prompt(32)
    for calls in range(1, 2001):
        generate(model, first_block + unique_prompt(97), 2)
        if calls in (1, 250, 500, 1000, 1500, 2000):
            sizes = (f"{size / 2**20:,.0f}" for size in (resident(), gs.idle_memory()))
            rows.append([f"{calls:,}", *sizes, f"{time.perf_counter() - start:.0f}"])
    print_table(rows)


if __name__ == "__main__":
    run_parts(__doc__, shared, unshared, memory)

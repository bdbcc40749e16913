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
from memory import resident
from tables import print_table, ratio
from turns import SMALL, in_turn, run_parts

import graphswitch as gs

_seeds = itertools.count()


def new_tokens(length: int) -> list[int]:
    """No other call has them."""
    draw = random.Random(next(_seeds))
    return [draw.randrange(100, 40_000) for _ in range(length)]


def generate(model: Any, prompt: list[int], count: int, prefix_cache: bool = True, **options: Any) -> int:
    """In the default mode. Returns how many tokens were reused."""
    with gs.mode(strict=True, prefix_cache=prefix_cache) as scope:
        model.generate(torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None, pad_token_id=0, **options)
    return scope.report.reused_tokens


def load() -> Any:
    model = hf.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.bfloat16)
    generate(model, new_tokens(300), 2)
    return model


def shared(rounds: int) -> None:
    """Whole calls for one token."""

    def again() -> None:
        if generate(model, document + new_tokens(24), 1) != len(document):
            raise SystemExit("the document was not reused")

    model, document = load(), new_tokens(1536)
    generate(model, document + new_tokens(24), 1)
    runs: dict[str, Callable[[], object]] = {"cold": lambda: generate(model, new_tokens(1560), 1), "again": again}
    runs["four"] = lambda: generate(model, new_tokens(1560), 1, do_sample=True, num_return_sequences=4)
    runs["beams"] = lambda: generate(model, new_tokens(1560), 1, num_beams=4)
    times = in_turn(runs, rounds)
    rows = [
        ["cold", "cold", "1"],
        ["again", "1,536 of them shared with an earlier call", ratio(times["cold"], times["again"])],
        ["four", "cold, for 4 returned sequences", ratio(times["cold"], times["four"])],
        ["beams", "cold, for 4 beams", ratio(times["cold"], times["beams"])],
    ]
    heading = ["the first token after 1,560", "seconds", "speed over cold"]
    print_table([heading, *([label, f"{median(times[name]):.3f}", speed] for name, label, speed in rows)])


def unshared(rounds: int) -> None:
    def call(length: int, count: int, prefix_cache: bool) -> None:
        generate(model, new_tokens(length), count, prefix_cache)

    model, rows = load(), [["nothing shared", "time with reuse on, over off"]]
    for length, count in ((64, 16), (384, 1)):
        times = in_turn({str(on): partial(call, length, count, on) for on in (True, False)}, 10 * rounds)
        rows.append([f"{length} tokens in, {count} out", ratio(times["True"], times["False"])])
    print_table(rows)


def memory(rounds: int) -> None:
    """The prompts differ after their first block, which they share so that each is kept."""
    model, rows, start = load(), [["calls", "resident MB", "idle MB", "seconds"]], time.perf_counter()
    opening = new_tokens(32)
    for calls in range(1, 2001):
        generate(model, opening + new_tokens(97), 2)
        if calls in (1, 250, 500, 1000, 1500, 2000):
            sizes = (f"{size / 2**20:,.0f}" for size in (resident(), gs.idle_memory()))
            rows.append([f"{calls:,}", *sizes, f"{time.perf_counter() - start:.0f}"])
    print_table(rows)


if __name__ == "__main__":
    run_parts(__doc__, shared, unshared, memory)

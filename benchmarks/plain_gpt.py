"""A GPT in plain PyTorch, as its author would write it, in each mode and under torch.compile."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import torch
from command_line import run_parts
from tables import print_against
from timing import seconds_of, time_settled

import graphswitch as gs

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
EXAMPLE = resolve_name("own_model")
PROMPT, TOKENS = list(range(32)), 128
generate = partial(EXAMPLE.generate.__wrapped__, prompt=PROMPT, new_tokens=TOKENS)  # without its decorator


def compare(name: str, rounds: int, **sizes: int) -> None:
    for grows in (False, True):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = EXAMPLE.Gpt(**sizes, grows=grows).eval()
        runs: dict[str, Callable[[], list[int]]] = {
            mode: partial(gs.inference(mode=mode, strict=True)(generate), model)
            for mode in ("graph", "replay", "eager", "stock")
        }
        runs["torch.compile"] = partial(generate, torch.compile(model))
        print("First calls, s:", ", ".join(f"{label} {seconds_of(run):.1f}" for label, run in runs.items()))
        assert len({tuple(run()) for run in runs.values()}) == 1
        cache = "grows by cat" if grows else "is written in place"
        times = time_settled(runs, rounds)
        for mode in ("graph", "eager"):
            print_against(f"{name}, {TOKENS} tokens, a cache that {cache}", times, mode)


def small(rounds: int) -> None:
    compare("11M weights", rounds, layers=6, width=384, vocab=256)


def large(rounds: int) -> None:
    compare("163M weights", rounds, layers=12, width=768, vocab=50_257)


if __name__ == "__main__":
    run_parts(__doc__, small, large)

"""What the benchmarks share: their text, their options, and taking turns."""

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch
import transformers as hf
from contenders import Work
from tables import ratio
from worker import Worker

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
Name = TypeVar("Name")
Result = TypeVar("Result")


def run_parts(description: str | None, *parts: Callable[[int], None]) -> None:
    """Each part is given the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    hf.utils.logging.disable_progress_bar()
    for part in parts:
        if options.only in (None, part.__name__):
            part(options.rounds)


def alternating(runs: Mapping[Name, Callable[[], Result]], rounds: int) -> dict[Name, list[Result]]:
    """What each returns in each round. Every other round goes backwards, so that a drift in speed favours none."""
    results: dict[Name, list[Result]] = {name: [] for name in runs}
    for round_ in range(rounds):
        for name in list(runs)[:: -1 if round_ % 2 else 1]:
            results[name].append(runs[name]())
    return results


def in_turn(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """The seconds that each takes in each round."""
    return alternating({name: partial(seconds_of, run) for name, run in runs.items()}, rounds)


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def lead(workers: Sequence[Worker], work: Work, rounds: int) -> str:
    """The first worker's speed over that of the fastest of the others, after a round to warm up."""
    rates = alternating({worker: partial(worker.rate, work) for worker in workers}, rounds + 1)
    ours, *theirs = (each[1:] for each in rates.values())
    return ratio(ours, max(theirs, key=median))

"""What the benchmarks that run in one process share: their text, their options, and taking turns."""

import argparse
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import transformers as hf

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())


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


def in_turn(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """The seconds that each takes in each round."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for round_ in range(rounds):
        for name in list(runs)[:: -1 if round_ % 2 else 1]:
            start = time.perf_counter()
            runs[name]()
            times[name].append(time.perf_counter() - start)
    return times

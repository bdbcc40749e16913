"""The modes beside transformers, plain and compiled: speed, the time to compile or capture, and memory."""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from contenders import CompiledTransformers, Contender, Transformers, Work
from tables import print_table, ratio
from transformers import AutoTokenizer
from turns import SMALL, TEXT, alternating
from worker import Worker, check_same_model

MODES = ("eager", "replay", "graph")
COMPILED = "compiled transformers"
Rates = dict[tuple[str, str], list[float]]  # tokens/s in each round, by (work, contender)


class Start(NamedTuple):
    """A process's first call, in seconds."""

    first_token: float  # over what later calls take
    whole: float  # over what later calls take: the time to compile
    second_token: float  # from the first: a whole step, in which a capture falls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(options.model)(TEXT)["input_ids"]
    works = {
        "decode": Work(ids[:32], 128),
        "sampled decode": Work(ids[:32], 128, sampling=True),
        "prefill": Work(ids[:512], 1),
    }
    with tempfile.TemporaryDirectory() as folder:
        makers: dict[str, Callable[[], Contender]] = {
            mode or "transformers": partial(Transformers, options.model, options.threads, mode, Path(folder, str(mode)))
            for mode in (None, *MODES)
        }
        makers[COMPILED] = partial(CompiledTransformers, options.model, options.threads, Path(folder, "compiled"))
        workers = {name: Worker(make) for name, make in makers.items()}
        starts = {name: first_call(worker, Work(ids[:32], 32)) for name, worker in workers.items()}
        with closing(Worker(makers["graph"])) as again:
            warm = first_call(again, Work(ids[:32], 32))
        check_same_model(workers, ids[:32])
        rates = measure(workers, works, options.rounds)
        peaks = {name: worker.peak_megabytes() for name, worker in workers.items()}
        for worker in workers.values():
            worker.close()
    print(f"{options.model}, bf16, {options.threads} threads, medians of {options.rounds} rounds\n")
    print_ratios(rates, starts, peaks)
    print_preparation(starts, warm)


def first_call(worker: Worker, work: Work) -> Start:
    first, *later = (worker.run(work) for _ in range(3))
    extra = np.array(first) - np.min(later, axis=0)
    return Start(extra[0], extra[-1], first[1] - first[0])


def measure(workers: dict[str, Worker], works: dict[str, Work], rounds: int) -> Rates:
    turns = {
        (job, name): partial(worker.rate, work)
        for name, worker in workers.items()
        for job, work in works.items()
        if name in MODES or job == "decode" or (name != COMPILED and not work.sampling)
    }
    return {turn: rates[1:] for turn, rates in alternating(turns, rounds + 1).items()}  # the first only warms up


def print_ratios(rates: Rates, starts: dict[str, Start], peaks: dict[str, float]) -> None:
    def row(label: str, job: str, peer: str) -> list[str]:
        return [label, *(ratio(rates[job, mode], rates[job, peer]) for mode in MODES)]

    print_table(
        [
            ["", *MODES],
            ["decode, tokens/s", *(f"{median(rates['decode', mode]):.1f}" for mode in MODES)],
            row("decode over replay", "decode", "replay"),
            row("decode over transformers", "decode", "transformers"),
            row(f"decode over {COMPILED}", "decode", COMPILED),
            row("prefill over transformers", "prefill", "transformers"),
            ["sampled over greedy", *(ratio(rates["sampled decode", mode], rates["decode", mode]) for mode in MODES)],
            ["peak memory over transformers", *(f"{peaks[mode] / peaks['transformers']:.2f}" for mode in MODES)],
            ["first token, extra s", *(f"{starts[mode].first_token:.2f}" for mode in MODES)],
        ]
    )


def print_preparation(starts: dict[str, Start], warm: Start) -> None:
    compiles = {COMPILED: starts[COMPILED], "graph, cold cache": starts["graph"], "graph, warm cache": warm}
    rows = [["preparation", "time", f"over {COMPILED}"]]
    for name, start in compiles.items():
        rows.append([name, f"{start.whole:.1f} s", f"{start.whole / starts[COMPILED].whole:.2f}"])
    rows.append(["replay, the step that captures", f"{1000 * starts['replay'].second_token:.0f} ms", ""])
    print_table(rows)


if __name__ == "__main__":
    main()

"""The modes beside transformers, plain and compiled: speed, the time to compile or capture, and memory."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from command_line import add_model, add_threads, new_parser
from contenders import CompiledTransformers, Contender, Transformers, Work
from inputs import TEXT
from tables import print_table, ratio
from timing import interleave
from transformers import AutoTokenizer
from worker import Worker, check_same_model, close_all

MODES = ("eager", "replay", "graph")
COMPILED = "compiled transformers"
Rates = dict[tuple[str, str], list[float]]  # tokens/s in each round, by (work, contender)


class FirstCall(NamedTuple):
    """A process's first call, in seconds."""

    first_token: float  # over what later calls take
    whole: float  # over what later calls take: the time to compile
    second_token: float  # from the first: a whole step, in which a capture falls


def main() -> None:
    parser = new_parser(__doc__)
    add_model(parser)
    add_threads(parser)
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
        first_calls = {name: first_call(worker, Work(ids[:32], 32)) for name, worker in workers.items()}
        with closing(Worker(makers["graph"])) as again:
            warm = first_call(again, Work(ids[:32], 32))
        check_same_model(workers, ids[:32])
        rates = measure(workers, works, options.rounds)
        peaks = {name: worker.peak_megabytes() for name, worker in workers.items()}
        close_all(workers.values())
    print(f"{options.model}, bf16, {options.threads} threads, medians of {options.rounds} rounds\n")
    print_ratios(rates, first_calls, peaks)
    print_preparation(first_calls, warm)


def first_call(worker: Worker, work: Work) -> FirstCall:
    first, *later = (worker.run(work) for _ in range(3))
    extra = np.array(first) - np.min(later, axis=0)
    return FirstCall(extra[0], extra[-1], first[1] - first[0])


def measure(workers: dict[str, Worker], works: dict[str, Work], rounds: int) -> Rates:
    """Compiled transformers only decodes greedily, and plain transformers also prefills."""
    runs = {
        (job, name): partial(worker.rate, work)
        for name, worker in workers.items()
        for job, work in works.items()
        if name in MODES or job == "decode" or (name != COMPILED and not work.sampling)
    }
    return interleave(runs, rounds, warm_up=1)


def print_ratios(rates: Rates, first_calls: dict[str, FirstCall], peaks: dict[str, float]) -> None:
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
            ["first token, extra s", *(f"{first_calls[mode].first_token:.2f}" for mode in MODES)],
        ]
    )


def print_preparation(first_calls: dict[str, FirstCall], warm: FirstCall) -> None:
    compiles = {COMPILED: first_calls[COMPILED], "graph, cold cache": first_calls["graph"], "graph, warm cache": warm}
    rows = [["preparation", "time", f"over {COMPILED}"]]
    for name, call in compiles.items():
        rows.append([name, f"{call.whole:.1f} s", f"{call.whole / first_calls[COMPILED].whole:.2f}"])
    rows.append(["replay, the step that captures", f"{1000 * first_calls['replay'].second_token:.0f} ms", ""])
    print_table(rows)


if __name__ == "__main__":
    main()

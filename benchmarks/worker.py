"""Keeps a contender alive in a fresh process, so that none shares threads, caches or memory with another."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection, Pipe
from statistics import median
from typing import Any, NamedTuple

import memory
from contenders import Work
from tables import ratio
from timing import interleave, let_threads_settle

_SPARE_BYTES = 2 * 2**30  # for a process's libraries, cache and activations


class Worker:
    """`python` may be another environment's, if `make` needs nothing from this one."""

    def __init__(self, make: Callable[[], object], python: str = sys.executable) -> None:
        self._pipe, child_end = Pipe()
        self._process = subprocess.Popen([python, __file__, str(child_end.fileno())], pass_fds=[child_end.fileno()])
        child_end.close()
        self._exchange(make)

    def run(self, work: Work) -> list[float]:
        times: list[float] = self.ask("run", work)
        return times

    def rate(self, work: Work) -> float:
        """Tokens a second of decode, or of prefill if the work is a single token."""
        let_threads_settle()
        times = self.run(work)
        return work.decode_rate(times) if work.new_tokens > 1 else work.prefill_rate(times)

    def ask(self, method: str, *arguments: Any) -> Any:
        return self._exchange((method, arguments))

    def peak_megabytes(self) -> float:
        return memory.peak(self._process.pid) / 2**20

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()

    def _exchange(self, message: object) -> Any:
        self._pipe.send(message)
        try:
            return self._pipe.recv()
        except EOFError:
            raise SystemExit("a contender has failed; its error is above") from None


def close_all(workers: Iterable[Worker]) -> None:
    for worker in workers:
        worker.close()


def speedup(workers: Sequence[Worker], work: Work, rounds: int) -> str:
    """The first worker's speed over that of the fastest of the others, after a round to warm up."""
    ours, *others = interleave({worker: partial(worker.rate, work) for worker in workers}, rounds, warm_up=1).values()
    return ratio(ours, max(others, key=median))


class Recipe(NamedTuple):
    """How to start a worker."""

    make: Callable[[], object]
    python: str = sys.executable
    batches: bool = True  # whether it can run several rows at once

    def start(self) -> Worker:
        return Worker(self.make, self.python)


class Pool(Mapping[str, Worker]):
    """Starts each worker when it is wanted, and first closes the longest idle until `bytes_per_worker` are free."""

    def __init__(self, recipes: Mapping[str, Recipe]) -> None:
        self.recipes = recipes
        self.bytes_per_worker = 0
        self._running: dict[str, Worker] = {}  # the longest idle first

    def __getitem__(self, name: str) -> Worker:
        if name not in self._running:
            while self._running and memory.available() < self.bytes_per_worker + _SPARE_BYTES:
                longest_idle = next(iter(self._running))
                self._running.pop(longest_idle).close()
            self._running[name] = self.recipes[name].start()
        self._running[name] = self._running.pop(name)  # moves it to the end
        return self._running[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.recipes)

    def __len__(self) -> int:
        return len(self.recipes)

    def close(self) -> None:
        close_all(self._running.values())
        self._running.clear()


def check_same_model(workers: Mapping[str, Worker], prompt: list[int], tolerance: float = 0.2) -> None:
    """After each of a few prefixes, every contender must pick the first one's token, or one that nearly ties.

    `tolerance` is in standard deviations of the logits. A token picked at random falls short by about four.
    """
    prefixes = [prompt[: len(prompt) // part] for part in (4, 2, 1)]
    first = next(iter(workers.values()))
    expected = [first.ask("logits", each) for each in prefixes]
    for name, worker in workers.items():
        for prefix, logits in zip(prefixes, expected, strict=True):
            if logits.max() - logits[worker.ask("likeliest", prefix)] > tolerance * logits.std():
                raise SystemExit(f"{name} is not running the same model: it picks another token")


def _serve(pipe: "Connection[Any, Any]") -> None:
    make = pipe.recv()
    contender = make()
    pipe.send(None)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(getattr(contender, method)(*arguments))


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    _serve(Connection(descriptor))

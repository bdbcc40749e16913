"""Keeps a contender alive in a fresh process, so that none shares threads, caches or memory with another."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import memory
from contenders import Work

_SPARE_BYTES = 2 * 2**30  # for a process's libraries, cache and activations


class Worker:
    """`python` may be another environment's, if `make` needs nothing from this one."""

    def __init__(self, make: Callable[[], object], python: str = sys.executable) -> None:
        self._pipe, theirs = Pipe()
        self._process = subprocess.Popen([python, __file__, str(theirs.fileno())], pass_fds=[theirs.fileno()])
        theirs.close()
        self._exchange(make)

    def run(self, work: Work) -> list[float]:
        times: list[float] = self.ask("run", work)
        return times

    def rate(self, work: Work) -> float:
        """Of decode, or of prefill if the work is a single token."""
        time.sleep(0.1)  # lets the previous contender's threads stop spinning
        return (work.decode_rate if work.new_tokens > 1 else work.prefill_rate)(self.run(work))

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


class Recipe(NamedTuple):
    make: Callable[[], object]
    python: str = sys.executable
    batches: bool = True  # whether it can run several rows at once

    def start(self) -> Worker:
        return Worker(self.make, self.python)


class Pool(Mapping[str, Worker]):
    """Starts each worker when it is wanted, and first closes the longest idle until `room` bytes are free."""

    def __init__(self, recipes: Mapping[str, Recipe]) -> None:
        self.recipes, self.room = recipes, 0
        self._running: dict[str, Worker] = {}  # the longest idle first

    def __getitem__(self, name: str) -> Worker:
        if name not in self._running:
            while self._running and memory.available() < self.room + _SPARE_BYTES:
                self._running.pop(next(iter(self._running))).close()
            self._running[name] = self.recipes[name].start()
        self._running[name] = self._running.pop(name)
        return self._running[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.recipes)

    def __len__(self) -> int:
        return len(self.recipes)

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()


def check_same_model(workers: Mapping[str, Worker], prompt: list[int], tolerance: float = 0.2) -> None:
    """After each of a few beginnings, every contender must pick the first one's token, or one that nearly ties.

    `tolerance` is in standard deviations of the logits. A token picked at random falls short by about four.
    """
    beginnings = [prompt[: len(prompt) // part] for part in (4, 2, 1)]
    expected = [next(iter(workers.values())).ask("logits", each) for each in beginnings]
    for name, worker in workers.items():
        for beginning, logits in zip(beginnings, expected, strict=True):
            if logits.max() - logits[worker.ask("likeliest", beginning)] > tolerance * logits.std():
                raise SystemExit(f"{name} is not running the same model: it picks another token")


def _serve(pipe: "Connection[Any, Any]") -> None:
    contender = pipe.recv()()
    pipe.send(None)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(getattr(contender, method)(*arguments))


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    _serve(Connection(descriptor))

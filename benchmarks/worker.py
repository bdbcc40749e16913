"""Keeps a contender alive in a fresh process, so that none shares threads, caches or memory with another."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from contenders import Contender, Work

_contender: Contender


def _start(make: Callable[[], Contender]) -> None:
    global _contender
    _contender = make()


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_contender, method)(*arguments)


def _peak_megabytes() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


class Worker:
    def __init__(self, make: Callable[[], Contender]) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_start, make).result()

    def run(self, work: Work) -> list[float]:
        times: list[float] = self.ask("run", work)
        return times

    def ask(self, method: str, *arguments: Any) -> Any:
        return self._process.submit(_call, method, *arguments).result()

    def peak_megabytes(self) -> float:
        """The most that the process has had resident. Linux only."""
        return self._process.submit(_peak_megabytes).result()

    def close(self) -> None:
        self._process.shutdown()

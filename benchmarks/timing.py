"""Timing in interleaved rounds, so that a drift in the machine's speed favours no contender."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

Name = TypeVar("Name")
Result = TypeVar("Result")


class Clock:
    """A streamer that notes when each token arrives, in seconds since the clock was made."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times: list[float] = []

    def put(self, tokens: Any = None) -> None:
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        pass


def order_in_round(names: Iterable[Name], round_: int) -> list[Name]:
    """Every other round goes backwards."""
    return list(names)[::-1] if round_ % 2 else list(names)


def interleave(runs: Mapping[Name, Callable[[], Result]], rounds: int, warm_up: int = 0) -> dict[Name, list[Result]]:
    """What each run returns in each round, after `warm_up` more rounds that do not count."""
    results: dict[Name, list[Result]] = {name: [] for name in runs}
    for round_ in range(warm_up + rounds):
        for name in order_in_round(runs, round_):
            result = runs[name]()
            if round_ >= warm_up:
                results[name].append(result)
    return results


def time_interleaved(runs: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 0) -> dict[str, list[float]]:
    """The seconds that each run takes in each round."""
    return interleave({name: partial(seconds_of, run) for name, run in runs.items()}, rounds, warm_up)


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def let_threads_settle() -> None:
    """The previous contender's threads spin for a while before they sleep."""
    time.sleep(0.1)


def fastest(settings: Mapping[Name, Callable[[], object]], rounds: int = 2) -> Name:
    """The setting whose best round is the quickest."""
    times = interleave({name: partial(seconds_of, run) for name, run in settings.items()}, rounds)
    return min(times, key=lambda name: min(times[name]))


def time_settled(runs: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 1) -> dict[str, list[float]]:
    """As `time_interleaved`, for contenders that have their own threads."""

    def settled(run: Callable[[], object]) -> float:
        let_threads_settle()
        return seconds_of(run)

    return interleave({name: partial(settled, run) for name, run in runs.items()}, rounds, warm_up)

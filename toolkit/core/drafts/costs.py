"""What a step costs on this machine, in units of a plain step of one row."""

import math

from graphswitch.models.protocol import StepBytes

# Before anything is timed: a row's arithmetic, and a draft's work besides reading its weights.
_ROW, _DRAFT_ROW, _DRAFT_OVERHEAD = 0.2, 0.11, 0.04
_LEVEL_RATE, _MIN_RATE = 0.3, 0.08  # the shares of an error that go to the level, and at least to a correction
_MAX_ERROR = 0.4  # in logarithms; a larger one is more likely another program's doing
_FADE = 0.999  # of a correction, with each timing, so that a size which once seemed slow is tried again


class StepCosts:
    """A cost is a guess from the bytes that are read, times a correction that is learnt from timings.

    A timing is taken to be the cost times a *level*, which follows the machine's load and the context's length. Only
    a change from one kind of step to another says anything about their corrections.
    """

    def __init__(self, step_bytes: StepBytes, draft_share: float) -> None:
        """`draft_share` is the share of those bytes that the drafter reads."""
        self._bytes, self._draft_share = step_bytes, draft_share
        self._guesses: dict[tuple[bool, int], float] = {}  # these three go by (is a draft, rows)
        self._corrections: dict[tuple[bool, int], float] = {}  # in logarithms
        self._timings: dict[tuple[bool, int], int] = {}
        self._level: float | None = None
        self._last: tuple[bool, int] | None = None

    def check(self, rows: int) -> float:
        """Of a step of the model."""
        return self._cost((False, rows))

    def draft(self, rows: int) -> float:
        """Of one draft for each row."""
        return self._cost((True, rows))

    def note(self, is_draft: bool, rows: int, seconds: float) -> None:
        kind, measured = (is_draft, rows), math.log(max(seconds, 1e-9))
        correction = self._correction(kind)
        error = measured - math.log(self._guess(kind)) - correction
        if self._level is None:
            self._level = error
        error = max(-_MAX_ERROR, min(error - self._level, _MAX_ERROR))
        if kind != self._last:
            self._timings[kind] = self._timings.get(kind, 0) + 1
            step = error * max(1 / (1 + self._timings[kind]), _MIN_RATE)
            correction, error = correction + step, error - step
        self._corrections = {other: value * _FADE for other, value in self._corrections.items()} | {kind: correction}
        self._level += _LEVEL_RATE * error
        self._last = kind

    def _cost(self, kind: tuple[bool, int]) -> float:
        return self._guess(kind) * math.exp(self._correction(kind))

    def _correction(self, kind: tuple[bool, int]) -> float:
        """A size that has not been timed takes that of the nearest one that has."""
        if kind in self._corrections:
            return self._corrections[kind]
        is_draft, rows = kind
        sizes = [size for other, size in self._corrections if other == is_draft]
        return self._corrections[is_draft, min(sizes, key=lambda size: abs(size - rows))] if sizes else 0.0

    def _guess(self, kind: tuple[bool, int]) -> float:
        """Reading and arithmetic overlap, so their times add as the sides of a right triangle do."""
        if kind not in self._guesses:
            is_draft, rows = kind
            reading = self._bytes.for_rows(rows) / self._bytes.for_rows(1)
            if is_draft:
                cost = math.hypot(self._draft_share * reading, _DRAFT_ROW * rows) + _DRAFT_OVERHEAD
            else:
                cost = math.hypot(reading, _ROW * rows)
            self._guesses[kind] = cost / math.hypot(1, _ROW)
        return self._guesses[kind]

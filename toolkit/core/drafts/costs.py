"""What a step costs on this machine, in units of a plain step of one row."""

import math
from bisect import bisect
from functools import cache

from graphswitch.models.protocol import StepBytes

# Before anything is timed: a row's arithmetic, and a draft's work besides reading its weights.
_ROW, _DRAFT_ROW, _DRAFT_OVERHEAD = 0.14, 0.08, 0.04
_LEVEL_RATE, _MIN_RATE = 0.3, 0.04  # the shares of an error that go to the level, and at least to a correction
_PRIOR_TIMINGS = 4  # that a guess is worth
_MAX_ERROR = 0.25  # in logarithms; a larger one is more likely another program's doing
_FADE = 0.999  # of a correction, with each timing, so that a size which once seemed slow is tried again
_KNOTS = (1, 6, 12, 24, 48, 96)  # rows; corrections are interpolated between these, so that noise leaves no bumps


class StepCosts:
    """A cost is a guess from the bytes that are read, times a correction that is learnt from timings.

    A timing is taken to be the cost times a *level*, which follows the machine's load and the context's length. Only
    a change from one kind of step to another says anything about their corrections.
    """

    def __init__(self, step_bytes: StepBytes, draft_share: float) -> None:
        """`draft_share` is the share of those bytes that the drafter reads."""
        self._bytes, self.draft_share = step_bytes, draft_share
        self._guesses: dict[tuple[bool, int], float] = {}  # by (is a draft, rows)
        # Each of these three has a value for checks, and then one for drafts.
        self._offsets = [0.0, 0.0]  # in logarithms, for any number of rows
        self._corrections = [[0.0] * len(_KNOTS), [0.0] * len(_KNOTS)]  # on top of the offset, at each knot
        self._timings = [[0.0] * len(_KNOTS), [0.0] * len(_KNOTS)]
        self._level: float | None = None
        self._last: tuple[bool, int] | None = None

    def check(self, rows: int) -> float:
        """Of a step of the model."""
        return self._cost(False, rows)

    def draft(self, rows: int) -> float:
        """Of a step of the drafter."""
        return self._cost(True, rows)

    def note(self, is_draft: bool, rows: int, seconds: float) -> None:
        error = math.log(max(seconds, 1e-9) / self._cost(is_draft, rows))
        if self._level is None:
            self._level = error
        error = max(-_MAX_ERROR, min(error - self._level, _MAX_ERROR))
        if (is_draft, rows) != self._last:
            corrections, timings = self._corrections[is_draft], self._timings[is_draft]
            corrections[:] = [correction * _FADE for correction in corrections]
            self._offsets[is_draft] += error * _rate(sum(timings))
            for knot, weight in _knots_of(rows):
                corrections[knot] += error * weight * _rate(timings[knot])
                timings[knot] += weight
        self._level += _LEVEL_RATE * error
        self._last = is_draft, rows

    def _cost(self, is_draft: bool, rows: int) -> float:
        (below, below_weight), (above, above_weight) = _knots_of(rows)
        corrections = self._corrections[is_draft]
        correction = self._offsets[is_draft] + below_weight * corrections[below] + above_weight * corrections[above]
        return self._guess((is_draft, rows)) * math.exp(correction)

    def _guess(self, kind: tuple[bool, int]) -> float:
        """Reading and arithmetic overlap, so their times add as the sides of a right triangle do."""
        if kind not in self._guesses:
            is_draft, rows = kind
            reading = self._bytes.for_rows(rows) / self._bytes.for_rows(1)
            if is_draft:
                cost = math.hypot(self.draft_share * reading, _DRAFT_ROW * rows) + _DRAFT_OVERHEAD
            else:
                cost = math.hypot(reading, _ROW * rows)
            self._guesses[kind] = cost / math.hypot(1, _ROW)
        return self._guesses[kind]


def _rate(timings: float) -> float:
    return max(1 / (_PRIOR_TIMINGS + timings), _MIN_RATE)


@cache
def _knots_of(rows: int) -> tuple[tuple[int, float], tuple[int, float]]:
    """The indices of the two knots around it, each with its weight."""
    above = min(bisect(_KNOTS, rows), len(_KNOTS) - 1)
    weight = min((rows - _KNOTS[above - 1]) / (_KNOTS[above] - _KNOTS[above - 1]), 1)
    return (above - 1, 1 - weight), (above, weight)

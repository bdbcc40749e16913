"""A request's place in a grammar, which llguidance follows."""

import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from graphswitch.ops.runtime.integers import ceil_div

from .media import Array


class MaskBudget:
    """The CPU time that one caller's masks may take, since the whole batch waits for them.

    A usual mask takes under a millisecond, but an ambiguous grammar's grow without bound.
    """

    BURST, FOR_EACH_MASK = 2.0, 0.01  # seconds

    def __init__(self) -> None:
        self._left = self.BURST

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def spend(self, seconds: float) -> None:
        self._left = min(self._left + self.FOR_EACH_MASK, self.BURST) - seconds


class GrammarMatcher:
    """Gives the mask of the tokens that may come next.

    It is told the whole output each time, so a rejected draft or a failed step needs no undoing.

    Attributes:
        mask_bytes: of a mask, which has a bit for each token.
        budget: once it is spent, no token is allowed.
    """

    def __init__(self, matcher: Any, vocab: int, end_ids: Sequence[int]) -> None:
        self.mask_bytes, self._matcher, self._end_ids = ceil_div(vocab, 8), matcher, end_ids
        self._consumed: list[int] = []
        self.budget: MaskBudget | None = None

    @property
    def problem(self) -> str:
        """Why it allows no token any more, if so."""
        if self.budget is not None and self.budget.is_spent:
            return "following it takes too long; make it simpler or less ambiguous"
        return str(self._matcher.get_error()).partition("\n")[0]

    def mask_after(self, output: list[int]) -> Array:
        if self.budget is not None and self.budget.is_spent:
            return np.zeros(self.mask_bytes, np.uint8)
        began = time.thread_time()
        self._go_to(output)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8, self.mask_bytes)
        if self.budget is not None:
            self.budget.spend(time.thread_time() - began)
        return np.zeros_like(mask) if self._matcher.is_error() else mask

    def allowed_of(self, output: list[int], drafts: list[int]) -> list[int]:
        """The first drafts, as far as they keep to the grammar and do not end it."""
        self._go_to(output)
        drafts = list(takewhile(lambda id_: id_ not in self._end_ids, drafts))
        return drafts[: self._matcher.validate_tokens(drafts)] if drafts else []

    def _go_to(self, output: list[int]) -> None:
        kept = min(len(output), len(self._consumed))
        while self._consumed[:kept] != output[:kept]:
            kept -= 1
        if kept < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - kept)
        self._matcher.consume_tokens(output[kept:])
        self._consumed = output

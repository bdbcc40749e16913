"""What the core asks of whatever drafts tokens, and the rule by which drafts are checked."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from .request import Request

MAX_DRAFTS = 15


class AcceptanceRule(NamedTuple):
    """The last arguments of `speculate_verify`."""

    name: str = "target"
    window: int = 2
    max_candidates: int = 5
    one_step_stop: bool = False


class DraftingStep(NamedTuple):
    """The step that is about to run.

    Attributes:
        requests: those of the speculator's that may have drafts.
        tokens: that the step computes so far, for all of its requests.
        has_prompts: some request, in the step or waiting, has had no token yet.
        reserve: gives a request room for up to that many drafts, and returns for how many it has.
    """

    requests: Sequence[Request]
    tokens: int
    has_prompts: bool
    reserve: Callable[[Request, int], int]


class Speculator(Protocol):
    """Its methods are called in the core's turn, but for `learn`, which a processed request's client may call."""

    def draft(self, step: DraftingStep) -> None:
        """Give requests their `drafts` and their `draft_source`."""

    def note_time(self, rows: int, seconds: float) -> None:
        """A replayed decode step has taken that long, not counting its drafting."""

    def learn(self, request: Request, accepted: int) -> None:
        """The request has its new tokens, and still has its drafts."""

    def forget(self, request: Request) -> None: ...

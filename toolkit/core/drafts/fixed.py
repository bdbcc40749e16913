"""Drafts from one proposer that the user has named, as many as are expected to pay by fixed costs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from graphswitch.core.request import Request
from graphswitch.core.speculation import MAX_DRAFTS, DraftingStep

# In steps of one token: what each further token adds, and what a step costs for having drafts at all.
_TOKEN_COST = {"cpu": 0.15, "cuda": 0.02}
_OVERHEAD = 0.08
_PRIOR_WEIGHT = 4  # in drafts
_FADE, _IDLE_FADE = 0.9, 0.99  # of the evidence, with each step that adds to it or does not


class Prospect(NamedTuple):
    """What a proposer could draft for a request. Acceptance is followed apart for each kind."""

    kind: int
    prior: float  # the chance that a draft of this kind is accepted, before any has been seen
    first: int | None = None  # the first draft, if it is known at no cost


class Proposer(Protocol):
    source: str
    """Its name in the report."""
    cost: float
    """Of drafting one token, in steps of the target."""

    def prospect(self, request: Request) -> Prospect | None: ...

    def propose(self, counts: Mapping[Request, int]) -> Mapping[Request, list[int]]:
        """Up to that many drafts for each request. Each has had a prospect in this step."""

    def forget(self, request: Request) -> None: ...


class _Evidence(NamedTuple):
    """Counts of drafts, which fade with each step."""

    accepted: float = 0.0
    judged: float = 0.0


@dataclass
class _AcceptanceStats:
    prospect: Prospect | None = None  # for the step that is running
    evidence: dict[int, _Evidence] = field(default_factory=dict)  # by the prospect's kind


class FixedSpeculator:
    """Drafts as many tokens as are expected to pay, which may be none."""

    def __init__(
        self, proposer: Proposer, device: torch.device, max_drafts: int = MAX_DRAFTS, rule: str = "target"
    ) -> None:
        self._proposer = proposer
        self._backs_off = rule not in ("all", "none")  # those two are for measuring
        self._max_drafts, self._token_cost = min(max_drafts, MAX_DRAFTS), _TOKEN_COST[device.type]
        self._stats: dict[Request, _AcceptanceStats] = {}
        self._has_drafted = False

    def draft(self, step: DraftingStep) -> None:
        wanted = {request: self._wanted(request, step.tokens) for request in step.requests}
        counts = {request: room for request, count in wanted.items() if (room := step.reserve(request, count)) > 0}
        if not counts:
            return
        for request, drafts in self._proposer.propose(counts).items():
            if request.matcher is not None:
                drafts = request.matcher.allowed_of(request.output, drafts)
            request.drafts, request.draft_source = drafts, self._proposer.source

    def note_time(self, rows: int, seconds: float) -> None:
        """It reads no clock, so runs repeat, and the ranks of a group agree."""

    def _wanted(self, request: Request, step_tokens: int) -> int:
        """The number of drafts that gives this request the most expected tokens for the step's cost."""
        stats = self._stats.setdefault(request, _AcceptanceStats())
        prospect = stats.prospect = self._proposer.prospect(request)
        if prospect is None:
            return 0
        most = min(self._max_drafts, request.tokens_left - 1)
        if not self._backs_off:
            return most
        evidence = stats.evidence.get(prospect.kind, _Evidence())
        chance = min((evidence.accepted + _PRIOR_WEIGHT * prospect.prior) / (evidence.judged + _PRIOR_WEIGHT), 0.999)
        # In a full batch the weights are shared already, and a draft costs nearly as much as a real token.
        cost = self._proposer.cost + self._token_cost * step_tokens / (1 + self._token_cost * (step_tokens - 1))
        best, best_gain = 0, 1.0
        if most > 0 and prospect.first is None and not self._has_drafted:  # only a draft can give it any evidence
            best = 1
        for padded in range(1, most + 2, 2):  # a request's rows then fill a bucket
            count = min(padded, most)
            expected_tokens = (1 - chance ** (count + 1)) / (1 - chance)
            if (gain := expected_tokens / (1 + _OVERHEAD + cost * padded)) > best_gain:
                best, best_gain = count, gain
        return best

    def learn(self, request: Request, accepted: int) -> None:
        stats = self._stats.get(request)
        if stats is None or stats.prospect is None:
            return
        prospect, stats.prospect = stats.prospect, None
        judged = min(accepted + 1, len(request.drafts))  # drafts after a rejected one say nothing
        if request.drafts:
            self._has_drafted = True
        elif prospect.first is not None:  # the draft that was not made can be judged all the same
            accepted, judged = int(prospect.first == request.tokens[-1]), 1
        earlier, fade = stats.evidence.get(prospect.kind, _Evidence()), _FADE if judged else _IDLE_FADE
        stats.evidence[prospect.kind] = _Evidence(earlier.accepted * fade + accepted, earlier.judged * fade + judged)

    def forget(self, request: Request) -> None:
        self._stats.pop(request, None)
        self._proposer.forget(request)

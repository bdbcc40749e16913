"""How many drafts each request gets in a step, and by which rule they are checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from .request import Request

MAX_DRAFTS = 15

# In steps of one token: what each further token adds, and what a step costs for having drafts at all.
_TOKEN_COST = {"cpu": 0.15, "cuda": 0.02}
_OVERHEAD = 0.08
_PRIOR_WEIGHT = 4  # in drafts
_FADE, _IDLE_FADE = 0.9, 0.99  # of the evidence, with each step that adds to it or does not


class AcceptanceRule(NamedTuple):
    """The last arguments of `speculate_verify`."""

    name: str = "target"
    window: int = 2
    max_candidates: int = 5
    one_step_stop: bool = False


class Prospect(NamedTuple):
    """What a proposer could draft for a request. Acceptance is followed apart for each kind."""

    kind: int
    prior: float  # the chance that a draft of this kind is accepted, before any has been seen
    first: int | None = None  # the first draft, if it is known at no cost


class Proposer(Protocol):
    cost: float
    """Of drafting one token, in steps of the target."""

    def prospect(self, request: Request) -> Prospect | None: ...
    def propose(self, counts: Mapping[Request, int]) -> Mapping[Request, list[int]]: ...
    def forget(self, request: Request) -> None: ...


@dataclass
class _AcceptanceStats:
    prospect: Prospect | None = None
    evidence: dict[int, tuple[float, float]] = field(default_factory=dict)  # by kind: drafts accepted, drafts judged


class Speculator:
    """Drafts as many tokens as are expected to pay, which may be none. No clock is read, so runs repeat."""

    def __init__(self, proposer: Proposer, device: torch.device, most: int = MAX_DRAFTS, rule: str = "target") -> None:
        self.proposer = proposer
        self.backs_off = rule not in ("all", "none")  # those two are for measuring
        self._most, self._token_cost = min(most, MAX_DRAFTS), _TOKEN_COST[device.type]
        self._stats: dict[Request, _AcceptanceStats] = {}
        self._has_drafted = False

    def wanted(self, request: Request, step_tokens: int) -> int:
        """The number of drafts that gives this request the most expected tokens for the step's cost."""
        stats = self._stats.setdefault(request, _AcceptanceStats())
        prospect = stats.prospect = self.proposer.prospect(request)
        most = min(self._most, request.prompt_len + request.settings.max_new_tokens - len(request.tokens) - 1)
        if prospect is None or not self.backs_off:
            return 0 if prospect is None else most
        accepted, judged = stats.evidence.get(prospect.kind, (0, 0))
        chance = min((accepted + _PRIOR_WEIGHT * prospect.prior) / (judged + _PRIOR_WEIGHT), 0.999)
        # In a full batch the weights are shared already, and a draft costs nearly as much as a real token.
        cost = self.proposer.cost + self._token_cost * step_tokens / (1 + self._token_cost * (step_tokens - 1))
        best, best_gain = int(most > 0 and prospect.first is None and not self._has_drafted), 1.0
        for count in range(1, most + 2, 2):  # a request's rows then fill a bucket
            gain = (1 - chance ** (min(count, most) + 1)) / (1 - chance) / (1 + _OVERHEAD + cost * count)
            if gain > best_gain:
                best, best_gain = min(count, most), gain
        return best

    def learn(self, request: Request, accepted: int) -> None:
        """Note how the drafts fared. It is called after a step, while the request still has them."""
        stats = self._stats.get(request)
        if stats is None or stats.prospect is None:
            return
        prospect, stats.prospect = stats.prospect, None
        self._has_drafted |= bool(request.drafts)
        judged = min(accepted + 1, len(request.drafts))
        if not request.drafts and prospect.first is not None:
            accepted, judged = prospect.first == request.tokens[-1], 1
        earlier, fade = stats.evidence.get(prospect.kind, (0, 0)), _FADE if judged else _IDLE_FADE
        stats.evidence[prospect.kind] = earlier[0] * fade + accepted, earlier[1] * fade + judged

    def forget(self, request: Request) -> None:
        self._stats.pop(request, None)
        self.proposer.forget(request)

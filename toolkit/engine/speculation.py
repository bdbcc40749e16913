"""How many drafts each request gets in a step, and by which rule they are checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from .request import Request

MOST_DRAFTS = 15

# In steps of one token: what each further token adds, and what a step costs for having drafts at all.
_TOKEN_COST = {"cpu": 0.15, "cuda": 0.02}
_OVERHEAD = 0.08
_PRIOR_WEIGHT = 4  # in drafts
_FADE, _IDLE_FADE = 0.9, 0.99  # of the evidence, with each step that adds to it or does not


class Verification(NamedTuple):
    """The last arguments of `speculate_verify`."""

    rule: str = "target"
    window: int = 2
    max_candidates: int = 5
    one_step_stop: bool = False


class Outlook(NamedTuple):
    """What a source could draft for a request. Acceptance is followed apart for each kind."""

    kind: int
    prior: float  # the chance that a draft of this kind is accepted, before any has been seen
    first: int | None = None  # the first draft, if it is known at no cost


class Source(Protocol):
    cost: float
    """Of drafting one token, in steps of the target."""

    def outlook(self, request: Request) -> Outlook | None: ...
    def draft(self, counts: Mapping[Request, int]) -> Mapping[Request, list[int]]: ...
    def forget(self, request: Request) -> None: ...
    def close(self) -> None: ...


@dataclass
class _Record:
    outlook: Outlook | None = None
    evidence: dict[int, tuple[float, float]] = field(default_factory=dict)  # by kind: drafts accepted, drafts judged


class Speculator:
    """Drafts as many tokens as are expected to pay, which may be none. No clock is read, so runs repeat."""

    def __init__(self, source: Source, device: torch.device, most: int = MOST_DRAFTS, rule: str = "target") -> None:
        self.source = source
        self.backs_off = rule not in ("all", "none")  # those two are for measuring
        self._most, self._token_cost = min(most, MOST_DRAFTS), _TOKEN_COST[device.type]
        self._records: dict[Request, _Record] = {}
        self._has_drafted = False

    def wanted(self, request: Request, step_tokens: int) -> int:
        """The number of drafts that gives this request the most expected tokens for the step's cost."""
        record = self._records.setdefault(request, _Record())
        outlook = record.outlook = self.source.outlook(request)
        most = min(self._most, request.prompt_len + request.settings.max_new_tokens - len(request.tokens) - 1)
        if outlook is None or not self.backs_off:
            return 0 if outlook is None else most
        accepted, judged = record.evidence.get(outlook.kind, (0, 0))
        chance = min((accepted + _PRIOR_WEIGHT * outlook.prior) / (judged + _PRIOR_WEIGHT), 0.999)
        # In a full batch the weights are shared already, and a draft costs nearly as much as a real token.
        cost = self.source.cost + self._token_cost * step_tokens / (1 + self._token_cost * (step_tokens - 1))
        best, best_gain = int(most > 0 and outlook.first is None and not self._has_drafted), 1.0
        for count in range(1, most + 2, 2):  # a request's rows then fill a bucket
            gain = (1 - chance ** (min(count, most) + 1)) / (1 - chance) / (1 + _OVERHEAD + cost * count)
            if gain > best_gain:
                best, best_gain = min(count, most), gain
        return best

    def learn(self, request: Request, accepted: int) -> None:
        """Note how the drafts fared. It is called after a step, while the request still has them."""
        record = self._records.get(request)
        if record is None or record.outlook is None:
            return
        outlook, record.outlook = record.outlook, None
        self._has_drafted |= bool(request.drafts)
        judged = min(accepted + 1, len(request.drafts))
        if not request.drafts and outlook.first is not None:
            accepted, judged = outlook.first == request.tokens[-1], 1
        earlier, fade = record.evidence.get(outlook.kind, (0, 0)), _FADE if judged else _IDLE_FADE
        record.evidence[outlook.kind] = earlier[0] * fade + accepted, earlier[1] * fade + judged

    def forget(self, request: Request) -> None:
        self._records.pop(request, None)
        self.source.forget(request)

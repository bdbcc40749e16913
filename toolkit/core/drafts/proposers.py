"""Where drafts come from: the request's own tokens, or a smaller model."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle, islice, takewhile
from typing import NamedTuple

from graphswitch.core.core import EngineCore
from graphswitch.core.request import FOREVER, Request
from graphswitch.core.speculation import MAX_DRAFTS
from graphswitch.models.protocol import Model
from graphswitch.ops.runtime.scope import Scope, active_scope

from .fixed import Prospect

MAX_NGRAM_LENGTH = 6
NGRAM_PRIORS = (0.15, 0.3, 0.5, 0.65, 0.75, 0.85)  # by the length of the match
_DRAFT_MODEL_PRIOR = 0.75


class Match(NamedTuple):
    length: int
    following: list[int]


class PromptLookup:
    """Finds the longest run of a request's last tokens earlier in it, and drafts what followed it the last time."""

    source, cost = "ngram", 0.0

    def __init__(self, longest: int = MAX_NGRAM_LENGTH) -> None:
        self._longest = longest
        self._texts: dict[Request, str] = {}  # a character for each token, since strings are searched fast
        self._following: dict[Request, list[int]] = {}  # what `prospect` has found for the coming step

    def match(self, request: Request, count: int) -> Match | None:
        """The request's drafts count as its tokens. If what follows reaches the end, it is taken to repeat."""
        text = self._texts.get(request, "")
        text = self._texts[request] = text + _as_text(request.tokens[len(text) :])
        text += _as_text(request.drafts)
        length, start = 0, len(text)
        while length < self._longest and (found := text.rfind(text[-length - 1 :], 0, -1)) >= 0:
            length += 1
            start = found + length
        following, vocab = islice(cycle(map(ord, text[start : start + count])), count), request.model.spec.vocab
        tokens = list(takewhile(lambda id_: id_ < vocab, following))  # an image's placeholder may have no embedding
        return Match(length, tokens) if tokens else None

    def prospect(self, request: Request) -> Prospect | None:
        if (match := self.match(request, MAX_DRAFTS)) is None:
            return None
        self._following[request] = match.following
        kind = min(match.length, len(NGRAM_PRIORS))
        return Prospect(kind, NGRAM_PRIORS[kind - 1], match.following[0])

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        return {request: self._following[request][:count] for request, count in counts.items()}

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)
        self._following.pop(request, None)


def _as_text(tokens: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class DraftModel:
    """Runs a copy of each request, its drafter, on another model. They share a seed, so sampled drafts agree too."""

    source = "model"

    def __init__(self, model: Model, core: EngineCore, target: Model) -> None:
        self.cost = relative_cost(model, target)
        self._model, self._core, self._target_vocab = model, core, target.spec.vocab
        self._drafters: dict[Request, Request] = {}
        self._agreed: dict[Request, int] = {}  # how many of a drafter's tokens are known to be the request's

    def prospect(self, request: Request) -> Prospect | None:
        spec, unseen = self._model.spec, request.tokens[self._agreed.get(request, 0) :]
        fits = len(request.tokens) + MAX_DRAFTS <= (spec.max_positions or FOREVER) and max(unseen) < spec.vocab
        return Prospect(kind=0, prior=_DRAFT_MODEL_PRIOR) if fits else None

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        core, scope = self._core, active_scope()
        assert scope is not None
        drafters = core.in_turn(lambda: [self._caught_up(request, count, scope) for request, count in counts.items()])
        while core.in_turn(lambda: any(drafter.is_runnable and not drafter.error for drafter in drafters)):
            core.step()
        for drafter in drafters:
            if drafter.error is not None:
                raise drafter.error
        drafts = {}
        for request, drafter in zip(counts, drafters, strict=True):
            new = drafter.tokens[len(request.tokens) :]
            drafts[request] = list(takewhile(lambda id_: 0 <= id_ < self._target_vocab, new))
            if drafter.finish:
                self.forget(request)
        return drafts

    def forget(self, request: Request) -> None:
        self._agreed.pop(request, None)
        if request in self._drafters:
            self._core.abort([self._drafters[request]])
            del self._drafters[request]

    def _caught_up(self, request: Request, drafts: int, scope: Scope) -> Request:
        """The request's drafter, with its rejected drafts replaced by the tokens that the request really got."""
        if request not in self._drafters:
            endless = replace(request.settings, max_new_tokens=FOREVER, end_ids=(), stops=(), reasoning_ids=(-1, -1))
            self._drafters[request] = Request(request.tokens[: request.prompt_len], endless, request.seed)
            self._core.add([self._drafters[request].bind(self._model, scope)])
        drafter, agreed, length = self._drafters[request], self._agreed.get(request, 0), len(request.tokens)
        comparable = min(drafter.kv.computed, length - 1)
        while agreed < comparable and drafter.tokens[agreed] == request.tokens[agreed]:
            agreed += 1
        drafter.bind(self._model, scope).rewrite(agreed, request.tokens[agreed:])
        drafter.pause_at, drafter.kv.rewinds_to = length + drafts, length
        self._agreed[request] = length
        return drafter


def relative_cost(drafter: Model, target: Model) -> float:
    return max(drafter.step_bytes.for_rows(1), 1) / max(target.step_bytes.for_rows(1), 1)

"""Where drafts come from: the request's own tokens, or a smaller model."""

from array import array
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from graphswitch.models.loaded import LoadedModel
from graphswitch.models.parts import Decoder, Mixture
from graphswitch.ops.runtime.scope import Scope, active_scope
from graphswitch.ops.runtime.trees import tensors_in

from .core import EngineCore
from .request import FOREVER, Request
from .speculation import MAX_DRAFTS, Prospect

MAX_NGRAM_LENGTH = 6
_PRIORS = (0.15, 0.3, 0.5, 0.65, 0.75, 0.85)  # by the length of the match


class PromptLookup:
    """Finds the longest run of a request's last tokens earlier in it, and drafts what followed its first occurrence."""

    cost = 0.0

    def __init__(self, longest: int = MAX_NGRAM_LENGTH) -> None:
        self._longest = longest
        self._copies: dict[Request, array[int]] = {}
        self._found: dict[Request, int] = {}  # where the drafts begin

    def prospect(self, request: Request) -> Prospect | None:
        copy = self._copies.setdefault(request, array("q"))
        copy.extend(request.tokens[len(copy) :])
        tokens = np.frombuffer(copy, np.int64)
        ends, size = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
        if not len(ends):
            return None
        while size < min(self._longest, len(tokens)):
            longer = ends[(ends >= size) & (tokens[ends - size] == tokens[-1 - size])]
            if not len(longer):
                break
            ends, size = longer, size + 1
        start = self._found[request] = int(ends[0]) + 1
        kind = min(size, len(_PRIORS))
        return Prospect(kind, _PRIORS[kind - 1], request.tokens[start])

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        return {r: r.tokens[self._found[r] : self._found[r] + count] for r, count in counts.items()}

    def forget(self, request: Request) -> None:
        self._copies.pop(request, None)
        self._found.pop(request, None)


class DraftModel:
    """Runs a copy of each request, its drafter, on another model. They share a seed, so sampled drafts agree too."""

    def __init__(self, model: LoadedModel, core: EngineCore, target: Decoder) -> None:
        self.cost = relative_cost(model.decoder, target)
        self._model, self._core = model, core
        self._vocab, self._target_vocab = model.decoder.vocab, target.vocab
        self._context = model.decoder.most_positions or FOREVER
        self._draft_requests: dict[Request, Request] = {}
        self._agreed: dict[Request, int] = {}  # how many of a drafter's tokens are known to be the request's

    def prospect(self, request: Request) -> Prospect | None:
        fits = len(request.tokens) + MAX_DRAFTS <= self._context
        return Prospect(0, 0.75) if fits and max(request.tokens[self._agreed.get(request, 0) :]) < self._vocab else None

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        scope = active_scope()
        assert scope is not None
        drafters = self._core.in_turn(
            lambda: [self._caught_up(request, count, scope) for request, count in counts.items()]
        )
        while self._core.in_turn(lambda: any(drafter.is_runnable and not drafter.error for drafter in drafters)):
            self._core.step()
        for drafter in drafters:
            if drafter.error is not None:
                raise drafter.error
        drafts = {request: self._draft_requests[request].tokens[len(request.tokens) :] for request in counts}
        for request, tokens in drafts.items():
            del tokens[next((i for i, id_ in enumerate(tokens) if not 0 <= id_ < self._target_vocab), len(tokens)) :]
            if self._draft_requests[request].finish:
                self.forget(request)
        return drafts

    def forget(self, request: Request) -> None:
        self._agreed.pop(request, None)
        if request in self._draft_requests:
            self._core.abort([self._draft_requests[request]])
            del self._draft_requests[request]

    def _caught_up(self, request: Request, drafts: int, scope: Scope) -> Request:
        """The request's drafter, with its rejected drafts replaced by the tokens that the request really got."""
        if request not in self._draft_requests:
            endless = replace(request.settings, max_new_tokens=FOREVER, end_ids=(), stops=(), reasoning_ids=(-1, -1))
            self._draft_requests[request] = Request(request.tokens[: request.prompt_len], endless, request.seed)
            self._core.add([self._draft_requests[request].bind(self._model, scope)])
        drafter, agreed = self._draft_requests[request], self._agreed.get(request, 0)
        while (
            agreed < min(drafter.computed, len(request.tokens) - 1) and drafter.tokens[agreed] == request.tokens[agreed]
        ):
            agreed += 1
        drafter.bind(self._model, scope).rewrite(agreed, request.tokens[agreed:])
        self._agreed[request], drafter.pause_at = len(request.tokens), len(request.tokens) + drafts
        drafter.rewinds_to = len(request.tokens)
        return drafter


def relative_cost(drafter: Decoder, target: Decoder) -> float:
    return _size(drafter) / _size(target)


def _size(decoder: Decoder) -> int:
    """The bytes that a step reads."""
    size = sum(weight.nbytes for weight in tensors_in((decoder.layers, decoder.head)))
    mlps = (getattr(layer.mlp, "mixture", layer.mlp) for layer in decoder.layers)
    for mixture in (mlp for mlp in mlps if isinstance(mlp, Mixture)):
        idle = 1 - mixture.router.top_k / len(mixture.router.weight.matrix)
        size -= int(idle * sum(weight.nbytes for weight in tensors_in((mixture.up, mixture.down))))
    return max(size, 1)

"""A direct call whose rows are requests, so that they share prefixes with each other and with any call."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphswitch.core.kv.pages import Pages
from graphswitch.core.kv.prefix_cache import reuses_prefixes
from graphswitch.core.request import FOREVER, Collected, KVState, PromptHidden, Request, RequestOptions, Settings
from graphswitch.core.sharing import CoreClient, SharedCore
from graphswitch.eager.cpu import has_only_our_kernels
from graphswitch.models.loaded import LoadedModel
from graphswitch.ops.runtime.scope import Scope, active_scope

from .logits import KnownBlock, keep_logits, logits_of
from .steps import DirectInputs, DirectSteps, Scored


def reusing_scope(core: SharedCore, model: LoadedModel, inputs: DirectInputs) -> Scope | None:
    """The current scope, if it reuses prefixes, and each row's real tokens are what a request's prompt would be."""
    scope, mask, columns = active_scope(), inputs.mask, inputs.mask.shape[1]
    if columns <= core.cache.block_size or inputs.vectors is not None or any(inputs.media):
        return None
    if scope is None or not reuses_prefixes(scope, core.cache.device) or not has_only_our_kernels():
        return None
    is_scaled = inputs.positions.max() >= (model.spec.rope_scales_from or FOREVER)  # as stock does, by padding too
    counts_from_zero = (inputs.positions == mask.cumsum(1) - 1)[mask].all()
    return scope if counts_from_zero and mask.any(1).all() and not is_scaled else None


class DirectRequests:
    """The scheduler computes the real tokens. Padding and the output layer come after that."""

    def __init__(
        self, core: SharedCore, model: LoadedModel, inputs: DirectInputs, kept: slice | Tensor | None, scope: Scope
    ) -> None:
        self._core, self._model, self._inputs, self._kept = core, model, inputs, kept
        self._needs_hidden = not (isinstance(kept, slice) and kept == slice(-1, None) and inputs.mask[:, -1].all())
        settings, scope = Settings(max_new_tokens=1), scope.child()
        prompts = (row[mask].tolist() for row, mask in zip(inputs.token_ids, inputs.mask, strict=True))
        self._requests = [
            Request(
                ids,
                settings,
                options=RequestOptions(holds_blocks=True, adapter=inputs.adapter_of(row)),
                collected=Collected(prompt_hidden=PromptHidden(len(ids))) if self._needs_hidden else Collected([]),
                kv=KVState(keeps_windows=inputs.keeps_windows),
            ).bind(model, scope)
            for row, ids in enumerate(prompts)
        ]
        self._client = CoreClient(core, self._requests)

    def run(self) -> Scored:
        return self._client.closing(self._score)

    def _score(self) -> Scored:
        core, model, requests, kept = self._core, self._model, self._requests, self._kept
        self._client.run_until_paused([FOREVER] * len(requests), first=self._start)
        pages = Pages.empty(core.cache, len(requests))
        call = core.in_turn(partial(DirectSteps, core, model, pages, self._inputs, [each.kv for each in requests]))
        if not self._needs_hidden:
            call.store_padding()
            logits = torch.stack([row for request in requests for row in request.collected.logits or ()])
            return Scored(logits.to(model.spec.dtype)[:, None], [], call.finished_pages())
        real = [own.states for request in requests if (own := request.collected.prompt_hidden)]
        [hidden] = call.hidden_states(all_layers=False, real=torch.cat(real))
        if kept is None:
            return Scored(hidden, [], call.finished_pages())
        if not (isinstance(kept, slice) and kept == slice(0, None)):
            return Scored(logits_of(core, model, hidden[:, kept]), [], call.finished_pages())
        logits = logits_of(core, model, hidden, core.in_turn(self._blocks))
        core.in_turn(lambda: keep_logits(core, logits, self._blocks()))
        return Scored(logits, [], call.finished_pages())

    def _start(self) -> None:
        self._core.add(self._requests, prefix_cache=True)
        self._core.scheduler.make_room(self._requests)

    def _blocks(self) -> list[KnownBlock]:
        """Those whose tokens lie side by side."""
        size, blocks = self._core.cache.block_size, []
        for row, (request, mask) in enumerate(zip(self._requests, self._inputs.mask, strict=True)):
            places = (np.flatnonzero(mask) + row * len(mask)).tolist()
            for index, key in enumerate(self._core.scheduler.prefixes.block_keys(request)):
                first, last = places[index * size], places[(index + 1) * size - 1]
                if last - first < size:
                    blocks.append(KnownBlock(key, first, was_reused=index * size < request.scheduling.reused))
        return blocks

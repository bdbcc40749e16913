"""How large each input of each matmul is, which the 4-bit copy is fitted to."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.core.core import EngineCore
from graphswitch.core.direct.steps import DirectInputs, DirectSteps
from graphswitch.core.kv.kv_cache import KVCache
from graphswitch.core.kv.pages import Pages
from graphswitch.core.request import FOREVER
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.quantised.draft_copy import key_of
from graphswitch.ops.lossless import packed_linear
from graphswitch.ops.runtime.registry import Op, Values
from graphswitch.ops.runtime.scope import Scope

_TOKENS = 48
_COMMON_IDS = 256, 600  # most vocabularies have special tokens and bytes first, and then the commonest words


class _Observer:
    reaches_inner_scopes = False

    def __init__(self) -> None:
        self.mean_squares: dict[Hashable, Tensor] = {}

    def __call__(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        if op in (ops.linear, ops.quantised_linear, packed_linear):
            x, weights, *_ = values
            self.mean_squares[key_of(weights)] = x[1:].float().square().mean(0)  # a first token is unlike the rest
        return op.run_kernel(scope, values)


def input_mean_squares(model: LoadedModel) -> dict[Hashable, Tensor]:
    """By each matmul's key. The tokens are arbitrary, so that nobody's prompt leaves a trace in the copy."""
    observer = _Observer()
    count = min(_TOKENS, model.spec.max_positions or FOREVER)
    token_ids = np.random.default_rng(0).integers(*_COMMON_IDS, (1, count)) % model.spec.vocab
    inputs = DirectInputs(token_ids, np.arange(count)[None], np.ones((1, count), bool))
    core = EngineCore(KVCache(model.spec))
    with Scope("eager", strict=False, parent=None).inner("eager", observer):
        core.in_turn(lambda: DirectSteps(core, model, Pages.empty(core.cache, 1), inputs).hidden_states(False))
    return observer.mean_squares

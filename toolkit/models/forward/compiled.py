"""The decoder under torch.compile. One layer is compiled, and serves every layer and every model of its shape."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from graphswitch.graphs.compiler import Compiled, specialised
from graphswitch.models.parts import Decoder, Embedding
from graphswitch.models.step import Step
from graphswitch.ops.runtime.scope import active_scope
from graphswitch.ops.runtime.trees import tensors_in

from .decoder import Forward, decoder_layer, logits_of
from .embedding import embed

Dims = Iterator[tuple[Tensor, int]]


class CompiledForward(Forward):
    """For a decoder of detached weights, so that frozen or not there is one compile.

    Tokens, rows, blocks and the block tables' width are left open.
    """

    splits_layers = False

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._parts: dict[Hashable, Compiled] = {}
        self._kept_alive: list[Any] = []  # the weights whose ids are in those keys

    def run(self, part: Callable[..., Any], weights: Any, *args: Any) -> Any:
        key = part, id(weights), args[-1] is None  # only a part's last argument is sometimes left out
        if key not in self._parts:
            label, open_dims = _PARTS[part]
            self._kept_alive.append(weights)
            self._parts[key] = specialised(part, label, (weights, *args), open_dims, is_small=True)
        if (scope := active_scope()) is not None and scope.audit is not None:
            return scope.audit.compiled_part(scope, self._parts[key], part, (weights, *args))
        return self._parts[key](weights, *args)


def _step_dims(step: Step) -> Dims:
    yield from ((tensor, 0) for tensor in tensors_in(step))
    yield step.block_tables, 1


def _embed_dims(embedding: Embedding, ropes: Any, norm: Any, width: int, step: Step) -> Dims:
    if isinstance(embedding.table, Tensor):  # which may be a call's `inputs_embeds`
        yield embedding.table, 0
    yield from _step_dims(step)


def _layer_dims(layer: Any, next_norm: Any, x: Tensor, residual: Tensor, cache: Any, step: Step, *inputs: Any) -> Dims:
    yield from ((tensor, 0) for tensor in tensors_in((x, residual, cache, inputs)))
    yield from _step_dims(step)


def _head_dims(head: Any, *tensors: Tensor | None) -> Dims:
    yield from ((tensor, 0) for tensor in tensors_in(tensors))


_PARTS: dict[Callable[..., Any], tuple[str, Callable[..., Dims]]] = {
    embed: ("the embedding", _embed_dims),
    decoder_layer: ("the decoder layer", _layer_dims),
    logits_of: ("the output layer", _head_dims),
}

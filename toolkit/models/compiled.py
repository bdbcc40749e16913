"""The decoder under torch.compile. One layer is compiled, and serves every layer and every model of its shape."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from graphswitch.graphs.compiler import Compiled, specialised
from graphswitch.ops.scope import active_scope

from .decoder import Decoder, LayerCache, Output, Parts, Step, decoder_layer, embed, forward, project

Dims = Iterator[tuple[Tensor, int]]


class CompiledForward:
    """`forward` for one reading of a model. Tokens, rows, blocks and the block tables' width are left open."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder: Decoder = tree_map_only(Tensor, Tensor.detach, decoder)  # frozen or not, one compile
        self._found: dict[tuple[Callable[..., Any], int], Compiled] = {}
        self._parts = Parts(
            self._part(embed, "the embedding", _embed_dims),
            self._part(decoder_layer, "the decoder layer", _layer_dims),
            self._part(project, "the output layer", _project_dims),
        )

    def __call__(self, step: Step, cache: Sequence[LayerCache]) -> Output:
        return forward(self._decoder, step, cache, self._parts)

    def _part(self, function: Callable[..., Any], label: str, dims: Callable[..., Dims]) -> Callable[..., Any]:
        def run(weights: Any, *args: Any) -> Any:
            key = function, id(weights)
            if key not in self._found:
                self._found[key] = specialised(function, label, (weights, *args), dims)
            if (scope := active_scope()) is not None and scope.audit is not None:
                return scope.audit.compiled_part(scope, self._found[key], function, (weights, *args))
            return self._found[key](weights, *args)

        return run


def _embed_dims(table: Tensor, token_ids: Tensor, positions: Tensor, *_: Any) -> Dims:
    yield from ((token_ids, 0), (positions, 0))


def _layer_dims(
    layer: Any, next_norm: Any, x: Tensor, residual: Tensor, cache: LayerCache, step: Step, angles: Tensor | None
) -> Dims:
    yield from ((tensor, 0) for tensor in (x, residual, *cache, *step, angles) if tensor is not None)
    yield step.block_tables, 1


def _project_dims(head: Any, x: Tensor, query_starts: Tensor) -> Dims:
    yield from ((x, 0), (query_starts, 0))

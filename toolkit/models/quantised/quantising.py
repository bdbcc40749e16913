"""A decoder with 8-bit or 4-bit copies in place of its matrices, or with an 8-bit cache."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphswitch.choices import PACKED, check_quantisation
from graphswitch.graphs.identity import placement
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.checksum import matrix_checksums
from graphswitch.models.parts import Decoder, Embedding, Linear, Mixture, Mxfp4
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Dense, Quantised, quantise
from graphswitch.ops.runtime.scope import Quantisation, Scope
from graphswitch.ops.runtime.trees import mapped

from .coded import has_quantised_weights
from .copies import cached_copy
from .lossless import packed

BITS = {"int8": 8, "int4": 4}


def checked_quantisation(weights: str | None = None, cache: str | None = None) -> Quantisation:
    check_quantisation(weights, cache)
    return Quantisation(weights, cache)


def rounding_of(kind: str | None) -> str | None:
    """The `quantize` option, if it is lossy."""
    return kind if kind in BITS else None


def refuse_in_verify(scope: Scope | None) -> None:
    """Call this where a model is about to run quantised. To `gs.verify`, the loss would look like a fault."""
    if scope is not None and scope.observer is not None:
        raise ValueError("gs.verify cannot judge a quantised model; `graphswitch verify --ops` checks its kernels")


def with_cache(decoder: Decoder, kind: str | None) -> Decoder:
    if kind is not None and decoder.cache.latent:
        raise Unsupported("quantize_cache cannot be applied to a latent cache; leave it out")
    return decoder if kind is None else decoder._replace(cache=decoder.cache._replace(is_quantised=True))


def quantised(decoder: Decoder, kind: str | None) -> Decoder:
    """The embedding and the output layer get 8 bits in either case. Routers, latent projections and MXFP4 are kept."""
    if kind is None:
        return decoder
    if kind == PACKED:
        return packed(decoder)
    if has_quantised_weights(decoder):
        raise Unsupported(
            "its weights are quantised already, and would only lose by a second rounding; leave out quantize"
        )
    copy = partial(_quantised_copy, matrix_checksums(decoder))

    def convert(parts: Any, bits: int) -> Any:
        return with_weights(parts, partial(copy, bits=bits))

    def table(embedding: Embedding) -> Embedding:
        if embedding.position_table is not None or not isinstance(embedding.table, Tensor):
            return embedding
        return embedding._replace(table=copy(Dense(embedding.table), 8))

    with outside_inference_mode():
        per_layer = decoder.per_layer
        if per_layer is not None:
            per_layer = per_layer._replace(
                embedding=table(per_layer.embedding), projection=convert(per_layer.projection, 8)
            )
        layers, head = convert(decoder.layers, BITS[kind]), convert(decoder.head, 8)
        return decoder._replace(embedding=table(decoder.embedding), layers=layers, head=head, per_layer=per_layer)


def quantised_parts(parts: Any, kind: str) -> Any:
    """Any parts of a model, with a copy in place of each weight of a linear layer."""
    with outside_inference_mode():
        return with_weights(parts, partial(_quantised_copy, matrix_checksums(parts), bits=BITS[kind]))


def with_weights(parts: Any, replace: Callable[[Any], Any]) -> Any:
    """The parts of a decoder, with each weight of a linear layer and each stack of experts replaced, but for MXFP4."""
    return with_matmuls(parts, lambda weights: tuple(map(replace, weights)))


def with_matmuls(parts: Any, replace: Callable[[Any], Any]) -> Any:
    """As `with_weights`, but the weights of one matmul are replaced together."""

    def replace_in(part: Linear | Mixture) -> Linear | Mixture:
        if isinstance(part, Linear):
            return part._replace(weights=replace(part.weights))
        if isinstance(part.up[0], Mxfp4):
            return part
        return part._replace(up=replace(part.up), down=replace(part.down), shared=with_matmuls(part.shared, replace))

    return mapped(parts, (Linear, Mixture), replace_in)


def current_copy(matrix: Tensor, bits: int) -> Quantised:
    """The quantised copy of one matrix or stack, as its bytes are now."""
    with outside_inference_mode(), torch.no_grad():
        return _quantised_copy(matrix_checksums(matrix), Dense(matrix), bits)


def _quantised_copy(checksums: dict[Hashable, int], weight: Dense, bits: int) -> Quantised:
    matrix, bias = weight
    copy = cached_copy(matrix, bits, checksums[placement(matrix)], partial(quantise, Dense(matrix), bits))
    return copy._replace(bias=None if bias is None else bias.flatten())

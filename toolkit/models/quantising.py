"""A decoder with 8-bit or 4-bit copies in place of its matrices, or with an 8-bit cache."""

import os
import threading
from collections.abc import Hashable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from graphswitch.choices import check_quantisation
from graphswitch.graphs.identity import placement
from graphswitch.ops import Dense, Quantised, quantise
from graphswitch.ops.registry import tensors_in
from graphswitch.ops.scope import Quantisation

from . import compressed_tensors
from .checksum import checksums
from .coded import is_coded
from .parts import Decoder, Embedding, Linear, Mixture, Mxfp4
from .reading import Unsupported

BITS = {"int8": 8, "int4": 4}

# Each copy lives as long as its original's memory. With it is the checksum that the original had.
_copies: WeakKeyDictionary[UntypedStorage, dict[Hashable, tuple[int, Quantised]]] = WeakKeyDictionary()
_making = threading.Lock()
os.register_at_fork(before=_making.acquire, after_in_parent=_making.release, after_in_child=_making.release)


def checked_quantisation(weights: str | None = None, cache: str | None = None) -> Quantisation:
    check_quantisation(weights, cache)
    return Quantisation(weights, cache)


def with_cache(decoder: Decoder, kind: str | None) -> Decoder:
    if kind is not None and (decoder.cache.latent or decoder.foreign is not None):
        what = "a latent cache" if decoder.cache.latent else "a model that is not on our decoder"
        raise Unsupported(f"quantize_cache cannot be applied to {what}; leave it out")
    return decoder if kind is None else decoder._replace(cache=decoder.cache._replace(is_quantised=True))


def quantised(decoder: Decoder, kind: str | None) -> Decoder:
    """The embedding and the output layer get 8 bits in either case. Routers, latent projections and MXFP4 are kept."""
    if kind is None:
        return decoder
    if is_coded(decoder):
        raise Unsupported(
            "its weights are quantised already, and would only lose by a second rounding; leave out quantize"
        )
    matrices = {placement(tensor): tensor for tensor in tensors_in(decoder) if tensor.ndim > 1}
    copy = partial(_copy, dict(zip(matrices, checksums(list(matrices.values())), strict=True)))

    def convert(part: Any, bits: int) -> Any:
        if isinstance(part, Linear):
            return part._replace(weights=tuple(copy(weight, bits) for weight in part.weights))
        if isinstance(part, Mixture):
            if isinstance(part.up[0], Mxfp4):
                return part
            up, down = (tuple(copy(stack, bits) for stack in stacks) for stacks in (part.up, part.down))
            return part._replace(up=up, down=down, shared=convert(part.shared, bits))
        if isinstance(part, tuple):
            return getattr(part, "_make", tuple)(convert(each, bits) for each in part)
        return part

    def table(embedding: Embedding) -> Embedding:
        if embedding.position_table is not None or not isinstance(embedding.table, Tensor):
            return embedding
        return embedding._replace(table=copy(Dense(embedding.table), 8))

    with _making, torch.inference_mode(False):
        if (own := decoder.per_layer) is not None:
            own = own._replace(embedding=table(own.embedding), projection=convert(own.projection, 8))
        layers, head = convert(decoder.layers, BITS[kind]), convert(decoder.head, 8)
        return decoder._replace(embedding=table(decoder.embedding), layers=layers, head=head, per_layer=own)


def current_copy(matrix: Tensor, bits: int) -> Quantised:
    """Of one matrix or stack, as its bytes are now."""
    with _making, torch.inference_mode(False), torch.no_grad():
        return _copy({placement(matrix): checksums([matrix])[0]}, Dense(matrix), bits)


def forget_copies() -> None:
    with _making:
        _copies.clear()
    compressed_tensors.forget_copies()


def _copy(sums: dict[Hashable, int], weight: Dense, bits: int) -> Quantised:
    made, key = _copies.setdefault(weight.matrix.untyped_storage(), {}), (placement(weight.matrix), bits)
    if key not in made or made[key][0] != sums[key[0]]:
        made[key] = sums[key[0]], quantise(Dense(weight.matrix), bits)
    return made[key][1]._replace(bias=None if weight.bias is None else weight.bias.flatten())

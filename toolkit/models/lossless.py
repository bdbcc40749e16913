"""A decoder whose linear layers have packed copies beside their matrices."""

from functools import partial
from typing import Any

import torch

from graphswitch.ops import Dense, Packed
from graphswitch.ops.lossless import pack

from .checksum import checksums
from .copies import cached_copy
from .parts import Decoder, Linear


def packed(decoder: Decoder) -> Decoder:
    """A layer with a weight that cannot be packed stays as it is, which gives the same bits. So do experts."""
    with torch.inference_mode(False):
        return decoder._replace(layers=_packed(decoder.layers), head=_packed(decoder.head))


def _packed(part: Any) -> Any:
    if not isinstance(part, Linear):
        return getattr(part, "_make", tuple)(map(_packed, part)) if isinstance(part, tuple) else part
    if not all(type(weight) is Dense for weight in part.weights):
        return part
    matrices = [weight.matrix for weight in part.weights]
    copies = [
        cached_copy(m, Packed, checksum, partial(pack, m))
        for m, checksum in zip(matrices, checksums(matrices), strict=True)
    ]
    weights = tuple(Packed(w.matrix, w.bias, *copy) for w, copy in zip(part.weights, copies, strict=True) if copy)
    return part._replace(weights=weights) if len(weights) == len(matrices) else part

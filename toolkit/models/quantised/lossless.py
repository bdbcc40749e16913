"""A decoder whose linear layers have packed copies beside their matrices."""

from collections.abc import Hashable
from functools import partial

from graphswitch.graphs.identity import placement
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.checksum import matrix_checksums
from graphswitch.models.parts import Decoder, Linear
from graphswitch.ops import Dense, Packed
from graphswitch.ops.lossless import pack
from graphswitch.ops.runtime.trees import mapped

from .copies import cached_copy


def packed(decoder: Decoder) -> Decoder:
    """A layer with a weight that cannot be packed stays as it is, which gives the same bits. So do experts."""
    parts = decoder.layers, decoder.head
    with outside_inference_mode():
        layers, head = mapped(parts, Linear, partial(_packed, matrix_checksums(parts)))
    return decoder._replace(layers=layers, head=head)


def _packed(checksums: dict[Hashable, int], linear: Linear) -> Linear:
    if not all(type(weight) is Dense for weight in linear.weights):
        return linear
    weights = []
    for matrix, bias in linear.weights:
        copy = cached_copy(matrix, Packed, checksums[placement(matrix)], partial(pack, matrix))
        if copy is None:
            return linear
        weights.append(Packed(matrix, bias, *copy))
    return linear._replace(weights=tuple(weights))

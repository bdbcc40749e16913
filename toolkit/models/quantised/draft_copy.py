"""The 4-bit copy of a model's matrices, with which the model drafts for itself."""

from collections.abc import Hashable
from typing import Any

import torch

from graphswitch.graphs import idle
from graphswitch.graphs.identity import placement
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.parts import Decoder
from graphswitch.ops import Dense, Packed, Quantised, quantise, quantised_embedding
from graphswitch.ops.quantised import GROUP, TILE
from graphswitch.ops.quantiser import on_kernels
from graphswitch.ops.runtime.integers import round_up
from graphswitch.ops.runtime.trees import tensors_in

from .quantising import with_weights

Weight = Dense | Packed | Quantised
_BYTES_PER_WEIGHT = 4.5 / 8  # with its share of a scale
_CHUNK = 2**22  # weights that are dequantised at a time


class DraftCopy:
    """The copies are kept by their originals' addresses, and keep no original alive.

    They need no checksum, since a stale one only drafts worse.

    Attributes:
        version: is replaced whenever a copy is made or freed.
    """

    def __init__(self) -> None:
        self.version = object()
        self._copies: dict[Hashable, Quantised] = {}
        idle.register_copy(self)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(list(self._copies.values())))

    def free(self) -> None:
        self._copies, self.version = {}, object()

    def lacking(self, decoder: Decoder) -> list[Weight]:
        """The weights that still need a copy. Copies that the decoder has no use for are freed."""
        wanted = {_key(weight): weight for weight in weights_to_copy(decoder)}
        if not self._copies.keys() <= wanted.keys():
            self._copies, self.version = {key: copy for key, copy in self._copies.items() if key in wanted}, object()
        return [weight for key, weight in wanted.items() if key not in self._copies]

    def add(self, weight: Weight) -> None:
        """Raises ValueError if the weight is not finite."""
        with outside_inference_mode():
            copy = _requantised(weight) if isinstance(weight, Quantised) else quantise(Dense(weight.matrix), bits=4)
        self._copies[_key(weight)], self.version = copy, object()

    def drafter(self, decoder: Decoder) -> Decoder | None:
        """The decoder on the copies, or None if one is lacking. It shares all else with the original."""
        copies, head = self._copies, decoder.head

        def replace(weight: Weight) -> Any:
            if not _needs_copy(weight):
                return weight
            return copies[_key(weight)]._replace(bias=None if weight.bias is None else weight.bias.flatten())

        try:
            if (exact := _exact_head(decoder)) is not None:
                head = with_weights(head, replace)._replace(exact=exact)
            return decoder._replace(layers=with_weights(decoder.layers, replace), head=head)
        except KeyError:
            return None


def weights_to_copy(decoder: Decoder) -> list[Weight]:
    found: list[Weight] = []
    with_weights(decoder.layers, found.append)
    if _exact_head(decoder) is not None:
        found += decoder.head.linear.weights
    return [weight for weight in found if _needs_copy(weight)]


def bytes_of_copy(weight: Weight) -> int:
    if isinstance(weight, Quantised):
        return int(weight.codes.numel() * _BYTES_PER_WEIGHT)
    *stack, outputs, inputs = weight.matrix.shape
    return int(torch.Size(stack).numel() * round_up(outputs, TILE) * round_up(inputs, GROUP) * _BYTES_PER_WEIGHT)


def _exact_head(decoder: Decoder) -> Dense | None:
    """In 4 bits an output layer picks badly, so it is copied only if its best tokens can be scored again."""
    weights, adapters = decoder.head.linear
    if adapters or len(weights) > 1 or isinstance(weights[0], Quantised):
        return None
    return Dense(weights[0].matrix, weights[0].bias)


def _needs_copy(weight: Weight) -> bool:
    return not isinstance(weight, Quantised) or (weight.codes.shape[2] == 8 and weight.order is None)


def _key(weight: Weight) -> Hashable:
    return placement(weight.codes if isinstance(weight, Quantised) else weight.matrix)


def _requantised(weight: Quantised) -> Quantised:
    """Padding rows are copied too, so that each matrix of a stack keeps its tiles."""
    tiles, groups = weight.codes.shape[:2]
    parts = []
    with on_kernels():
        for rows in torch.arange(tiles * TILE, device="cpu").split(round_up(_CHUNK // (groups * GROUP) + 1, TILE)):
            matrix = quantised_embedding(rows, weight.codes, weight.scales, groups * GROUP, weight.steps, weight.span)
            parts.append(quantise(Dense(matrix), bits=4))
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    return Quantised(codes, scales, weight.outputs)

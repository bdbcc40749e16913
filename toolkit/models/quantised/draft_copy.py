"""The 4-bit copy of a model's matrices, with which the model drafts for itself."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphswitch.graphs import idle
from graphswitch.graphs.identity import placement
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.parts import Decoder
from graphswitch.ops import Dense, Packed, Quantised, quantise, quantised_embedding
from graphswitch.ops.quantised import GROUP, TILE
from graphswitch.ops.rotation import Rotated, rotate_groups
from graphswitch.ops.runtime.integers import round_up
from graphswitch.ops.runtime.scope import on_kernels
from graphswitch.ops.runtime.trees import tensors_in

from .quantising import with_matmuls

Weight = Dense | Packed | Quantised
Matmul = Sequence[Weight]
"""Weights that are given the same input."""
_BYTES_PER_WEIGHT = 4.5 / 8  # with its share of a scale
_CHUNK = 2**20  # weights that are prepared at a time
_SIZE_FLOOR = 0.1  # of the inputs' mean square, since an input that was small on a few tokens may not always be


class _Copy(NamedTuple):
    """Of one matmul's weights. One that needs no copy has None."""

    weights: tuple[Quantised | None, ...]
    factors: Tensor | None  # if its inputs are rotated


class DraftCopy:
    """The copies are kept by their originals' addresses, and keep no original alive.

    They need no checksum, since a stale one only drafts worse.

    Attributes:
        version: is replaced whenever a copy is made or freed.
    """

    def __init__(self) -> None:
        self.version = object()
        self._copies: dict[Hashable, _Copy] = {}
        idle.register_copy(self)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(list(self._copies.values())))

    def free(self) -> None:
        self._copies, self.version = {}, object()

    def lacking(self, decoder: Decoder) -> list[Matmul]:
        """The matmuls that still need a copy. Copies that the decoder has no use for are freed."""
        wanted = {key_of(matmul): matmul for matmul in _matmuls_to_copy(decoder)}
        if not self._copies.keys() <= wanted.keys():
            self._copies, self.version = {key: copy for key, copy in self._copies.items() if key in wanted}, object()
        return [matmul for key, matmul in wanted.items() if key not in self._copies]

    def add(self, matmul: Matmul, mean_squares: Tensor | None) -> None:
        """Raises ValueError if a weight is not finite.

        With the `mean_squares` of its inputs, the weights of large inputs are scaled up and each group is rotated.
        That removes about a third of the drafts' misses.
        """
        with outside_inference_mode(), on_kernels():
            scales = None
            if mean_squares is not None and len(mean_squares) % GROUP == 0 and all(map(_needs_copy, matmul)):
                scales = _input_scales(mean_squares)
            weights = tuple(_copy_of(weight, scales) if _needs_copy(weight) else None for weight in matmul)
            copy = _Copy(weights, None if scales is None else 1 / (GROUP * scales))
        self._copies[key_of(matmul)], self.version = copy, object()

    def drafter(self, decoder: Decoder) -> Decoder | None:
        """The decoder on the copies, or None if one is lacking. It shares all else with the original."""
        copies, head = self._copies, decoder.head

        def replace(matmul: Matmul) -> Any:
            if not any(map(_needs_copy, matmul)):
                return matmul
            copy = copies[key_of(matmul)]
            weights: Any = tuple(map(_in_place_of, matmul, copy.weights))
            return weights if copy.factors is None else (Rotated(copy.factors, weights),)

        try:
            if (exact := _exact_head(decoder)) is not None:
                head = with_matmuls(head, replace)._replace(exact=exact)
            return decoder._replace(layers=with_matmuls(decoder.layers, replace), head=head)
        except KeyError:
            return None


def key_of(matmul: Matmul) -> Hashable:
    return tuple(placement(weight.codes if isinstance(weight, Quantised) else weight.matrix) for weight in matmul)


def weights_to_copy(decoder: Decoder) -> list[Weight]:
    return [weight for matmul in _matmuls_to_copy(decoder) for weight in matmul if _needs_copy(weight)]


def bytes_of_copy(weights: Sequence[Weight]) -> int:
    """At most, with the factors of a rotation."""
    shapes = map(_padded_shape, filter(_needs_copy, weights))
    return int(sum(inputs * (rows * _BYTES_PER_WEIGHT + torch.float32.itemsize) for rows, inputs in shapes))


def _matmuls_to_copy(decoder: Decoder) -> list[Matmul]:
    found: list[Matmul] = []
    with_matmuls(decoder.layers, found.append)
    if _exact_head(decoder) is not None:
        found.append(decoder.head.linear.weights)
    return [matmul for matmul in found if any(map(_needs_copy, matmul))]


def _padded_shape(weight: Weight) -> tuple[int, int]:
    if isinstance(weight, Quantised):
        return weight.codes.shape[0] * TILE, weight.codes.shape[1] * GROUP
    *stack, outputs, inputs = weight.matrix.shape
    return torch.Size(stack).numel() * round_up(outputs, TILE), round_up(inputs, GROUP)


def _exact_head(decoder: Decoder) -> Dense | None:
    """In 4 bits an output layer picks badly, so it is copied only if its best tokens can be scored again."""
    weights, adapters = decoder.head.linear
    if adapters or len(weights) > 1 or isinstance(weights[0], Quantised):
        return None
    return Dense(weights[0].matrix, weights[0].bias)


def _needs_copy(weight: Weight) -> bool:
    return not isinstance(weight, Quantised) or (weight.codes.shape[2] == 8 and weight.order is None)


def _in_place_of(weight: Weight, copy: Quantised | None) -> Weight:
    return weight if copy is None else copy._replace(bias=None if weight.bias is None else weight.bias.flatten())


def _input_scales(mean_squares: Tensor) -> Tensor:
    """The weights take half of each input's size, as in AWQ. Rotated, they are about as large as they were."""
    relative = (mean_squares / mean_squares.mean()).nan_to_num(1, 1, 1)
    return (relative + _SIZE_FLOOR).pow(0.25).div(GROUP**0.5)


def _copy_of(weight: Weight, scales: Tensor | None) -> Quantised:
    """A quantised weight's padding rows are copied too, so that each matrix of a stack keeps its tiles."""
    if isinstance(weight, Quantised):
        outputs, (rows, inputs) = weight.outputs, _padded_shape(weight)
    elif scales is None:
        return quantise(Dense(weight.matrix), bits=4)
    else:
        outputs, (rows, inputs) = len(weight.matrix), weight.matrix.shape
    parts, chunk = [], round_up(_CHUNK // inputs + 1, TILE)
    for first in range(0, rows, chunk):
        if isinstance(weight, Quantised):
            ids = torch.arange(first, min(first + chunk, rows), device="cpu")
            matrix = quantised_embedding(
                ids, weight.codes, weight.scales, inputs, weight.steps, weight.span, weight.levels
            )
        else:
            matrix = weight.matrix.detach()[first : first + chunk]
        parts.append(quantise(Dense(matrix if scales is None else rotate_groups(matrix, scales)), bits=4))
    return Quantised(torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts]), outputs)

"""Quantises a weight to 8 or 4 bits, with no calibration data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .matmul import Dense
from .quantised import GROUP, TILE, Quantised
from .runtime.draw import Draw
from .runtime.integers import ceil_div
from .runtime.registry import op
from .runtime.scope import on_kernels

# The codes that a group's largest weight is tried at, below the middle one. The lowest code is one further out than
# the highest, so the largest weight goes on that side, whatever its sign.
_PEAK_CODES = {8: (128, 127.25, 126.5, 125.75, 125, 124.25), 4: (8, 8.4, 8.8, 7.6, 7.2, 6.9)}
_CPU_CHUNK, _GPU_CHUNK = 2**22, 2**26  # weights at a time
_TINY = 1e-30


@torch.no_grad()
def quantise(weight: Dense, bits: int) -> Quantised:
    """A copy of a matrix, or of a stack. Each group of 32 gets the scale, of a few, with the least weighted error."""
    if bits not in _PEAK_CODES:
        raise ValueError(f"bits must be 8 or 4, but is {bits!r}")
    if not isinstance(weight, Dense) or weight.matrix.ndim not in (2, 3) or not weight.matrix.numel():
        raise TypeError("quantise takes a gs.ops.Dense whose matrix is [outputs, inputs], or a stack of those")
    stack = weight.matrix if weight.matrix.ndim == 3 else weight.matrix[None]
    matrices, outputs, inputs = stack.shape
    tiles, groups = ceil_div(outputs, TILE), ceil_div(inputs, GROUP)
    codes = stack.new_empty(matrices, tiles, groups, bits, 64, dtype=torch.uint8)
    scales = stack.new_empty(matrices, tiles, groups, TILE, dtype=torch.half)
    chunk_tiles = max(1, (_CPU_CHUNK if stack.is_cpu else _GPU_CHUNK) // (TILE * inputs))
    with on_kernels(stack.is_cpu):  # whatever the caller's mode is, since the kernel has the definition's bits
        for index, matrix in enumerate(stack.detach()):
            for first in range(0, tiles, chunk_tiles):
                end = first + chunk_tiles
                rows = matrix[first * TILE : end * TILE]
                codes[index, first:end], scales[index, first:end] = quantise_tiles(rows, bits)
    if not scales.isfinite().all():
        raise ValueError("a weight is inf, nan or too large to quantise")
    bias = None if weight.bias is None else weight.bias.flatten().clone()
    return Quantised(codes.flatten(0, 1), scales.flatten(0, 1), outputs, bias)


@op(shapes={"matrix": "float[outputs, inputs]"}, exact=True)
def quantise_tiles(matrix: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales of a symmetric `Quantised`."""
    outputs, inputs = matrix.shape
    padded = functional.pad(matrix.float(), (0, -inputs % GROUP, 0, -outputs % TILE))
    groups = padded.reshape(-1, TILE, ceil_div(inputs, GROUP), GROUP)
    scales = fitted_scales(groups, bits)
    codes = _signed_codes(groups, scales, bits) + 2 ** (bits - 1)
    quads = codes.to(torch.uint8).unflatten(3, (8, 4)).permute(0, 2, 3, 1, 4).flatten(3)  # [tiles, groups, 8, 64]
    if bits == 4:
        quads = quads[:, :, :4] | (quads[:, :, 4:] << 4)
    return quads.contiguous(), scales[..., 0].transpose(1, 2).half().contiguous()


def fitted_scales(
    groups: Tensor, bits: int, importance: Tensor | None = None, stored: Callable[[Tensor], Tensor] = Tensor.half
) -> Tensor:
    """For [..., 32], the scales [..., 1] with the least error, weighted by importance, once they are `stored`."""
    if importance is None:  # a model leans on its large weights, so their errors count for more
        importance = groups.abs() + (_group_sum(groups.square()) * (1 / GROUP)).sqrt()
    importance = importance * importance.amax(-1, keepdim=True).clamp(min=_TINY).reciprocal()

    def weighted_sum(values: Tensor) -> Tensor:
        return _group_sum(values.mul_(importance))

    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = highest.where(highest > -lowest, lowest)  # the weight of the largest magnitude, with its sign
    best_scale, best_error = peak, torch.full_like(peak, torch.inf)
    for peak_code in _PEAK_CODES[bits]:
        codes = _signed_codes(groups, peak * (-1 / peak_code), bits)
        least_squares = weighted_sum(codes * groups) / weighted_sum(codes * codes).clamp(min=_TINY)
        scale = stored(least_squares).float()
        error = weighted_sum(codes.mul_(scale).sub_(groups).square_())
        best_scale = scale.where(error < best_error, best_scale)
        best_error = error.minimum(best_error)
    return best_scale


def _group_sum(values: Tensor) -> Tensor:
    """In an order that a kernel can keep, since the last bit of an error may decide between two scales."""
    while values.shape[-1] > 1:
        first, second = values.chunk(2, dim=-1)
        values = first + second
    return values


def _signed_codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    inverse = scales.where(scales.abs() > _TINY, 1).reciprocal()
    return (groups * inverse).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


@quantise_tiles.check
def _check(matrix: Tensor, bits: int) -> None:
    if bits not in _PEAK_CODES or not matrix.numel():
        raise ValueError(f"bits must be 8 or 4, and the matrix not empty; bits is {bits!r}")


@quantise_tiles.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    matrix = draw.floats(draw.size(1, 40), draw.size(1, draw.choice([70, 600])), scale=draw.choice([0.02, 1e-7, 30]))
    return {"matrix": draw.place(matrix.round()) if draw.flag() else matrix, "bits": draw.choice([4, 8])}

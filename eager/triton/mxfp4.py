"""As the plain experts, with each tile of weights decoded after it is loaded."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .experts import COLUMNS, PLACES, places_of, routes
from .tiles import dot, program, run_of, widened


@triton.jit
def _level(code: tl.tensor) -> tl.tensor:
    number = (code & 7).to(tl.float32)
    size = tl.where(number < 5.0, number * 0.5, tl.where(number < 7.0, number - 2.0, 6.0))
    return tl.where((code & 8) == 0, size, -size)


@triton.jit(do_not_specialize=["experts"])
def _routed_mxfp4(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_strides: tl.tuple, order: tl.tensor, starts: tl.tensor,
    blocks: tl.tensor, exponents: tl.tensor, biases: tl.tensor, experts: tl.tensor, CHOICES: tl.constexpr,
    OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A group's levels are exact in any dtype, so its scale multiplies their product with x."""
    expert, place = places_of(order, starts, experts, PLACES)
    if tl.max(place) >= 0:
        column, k = run_of(program(1), COLUMNS)[None, :], run_of(0, 32)
        rows = x + place // CHOICES * x_strides[0] + place % CHOICES * x_strides[1]
        first, inside = (expert * OUTPUTS + column) * GROUPS, column < OUTPUTS
        total = tl.zeros((PLACES, COLUMNS), tl.float32)
        for group in range(GROUPS):
            left = tl.load(rows + (group * 32 + k[None, :]) * x_strides[2], place >= 0, 0.0)
            pair = tl.load(blocks + (first + group) * 16 + k[:, None] // 2, inside, 0).to(tl.int32)
            right = _level(pair >> (k[:, None] % 2 * 4).to(tl.int32)).to(left.dtype)
            scale = (tl.load(exponents + first + group, inside, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
            total += dot(left, right, tl.zeros((PLACES, COLUMNS), tl.float32)) * scale
        total += widened(biases + expert * OUTPUTS + column, inside)
        tl.store(out + place * out_stride + column, total, (place >= 0) & inside)


def mxfp4_routed_linear(x: Tensor, blocks: Tensor, exponents: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
    out, [(grid, *arguments)] = routes(x, [blocks.shape[:2]], experts, 1)
    if out.numel():
        _routed_mxfp4[grid](
            *arguments, blocks, exponents, bias.contiguous(), len(blocks), out.shape[1], *blocks.shape[1:3],
            PLACES, COLUMNS, num_warps=8 if x.dtype == torch.float32 else 4, num_stages=3,
        )  # fmt: skip
    return out

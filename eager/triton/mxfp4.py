"""As the grouped matmul in experts.py, with each tile of weights decoded after it is loaded."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable

from .experts import COLUMNS, PLACES, expert_and_places, plan_launches
from .tiles import dot, load_f32, program_id, tile_range


@triton.jit
def _decode(code: tl.tensor) -> tl.tensor:
    index = (code & 7).to(tl.float32)
    magnitude = tl.where(index < 5.0, index * 0.5, tl.where(index < 7.0, index - 2.0, 6.0))
    return tl.where((code & 8) == 0, magnitude, -magnitude)


@Launchable
@triton.jit(do_not_specialize=["experts"])
def _routed_mxfp4(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_strides: tl.tuple, order: tl.tensor, starts: tl.tensor,
    blocks: tl.tensor, exponents: tl.tensor, biases: tl.tensor, experts: tl.tensor, CHOICES: tl.constexpr,
    OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The 4-bit values are exact in any dtype, so a group's scale is applied after their matmul with x."""
    expert, place = expert_and_places(order, starts, experts, PLACES)
    if tl.max(place) >= 0:
        column, k = tile_range(program_id(1), COLUMNS)[None, :], tile_range(0, 32)
        rows = x + place // CHOICES * x_strides[0] + place % CHOICES * x_strides[1]
        first, mask = (expert * OUTPUTS + column) * GROUPS, column < OUTPUTS
        acc = tl.zeros((PLACES, COLUMNS), tl.float32)
        for group in range(GROUPS):
            x_tile = tl.load(rows + (group * 32 + k[None, :]) * x_strides[2], place >= 0, 0.0)
            pair = tl.load(blocks + (first + group) * 16 + k[:, None] // 2, mask, 0).to(tl.int32)
            w_tile = _decode(pair >> (k[:, None] % 2 * 4).to(tl.int32)).to(x_tile.dtype)
            scale = (tl.load(exponents + first + group, mask, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
            acc += dot(x_tile, w_tile, tl.zeros((PLACES, COLUMNS), tl.float32)) * scale
        acc += load_f32(biases + expert * OUTPUTS + column, mask)
        tl.store(out + place * out_stride + column, acc, (place >= 0) & mask)


def mxfp4_routed_linear(x: Tensor, blocks: Tensor, exponents: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
    out, [(grid, *arguments)] = plan_launches(x, [blocks.shape[:2]], experts, 1)
    if out.numel():
        _routed_mxfp4[grid](
            *arguments, blocks, exponents, bias.contiguous(), len(blocks), out.shape[1], *blocks.shape[1:3],
            PLACES, COLUMNS, num_warps=8 if x.dtype == torch.float32 else 4, num_stages=3,
        )  # fmt: skip
    return out

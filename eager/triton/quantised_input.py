"""The input of a quantised matmul, which is rounded to 8 bits once, and the sum of its products with a group of codes.

That sum is a whole number and exact. Every kernel scales and adds it here, so a token has the same bits in each.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.quantised import GROUP, Quantised
from graphswitch.ops.runtime.integers import ceil_div

from .quantised_layout import factor_at, has_offsets, pieces_of
from .tiles import load_f32, program_id, quantise_rows, tile_range

_GROUPS_PER_PROGRAM = 8


@Launchable
@triton.jit
def _round_groups(
    codes: tl.tensor, factors: tl.tensor, x: tl.tensor, strides: tl.tuple, order: tl.tensor,
    CHOICES: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row's codes [groups, 32], and its factors [groups, 4]: the scale, and the sums of each half and of both."""
    GROUPS: tl.constexpr = (INPUTS + 31) // 32
    row, group = program_id(0), tile_range(program_id(1), BLOCK)[:, None]
    k = group * 32 + tile_range(0, 32)[None, :]
    source = k if order is None else tl.load(order + k, k < INPUTS, -1)
    x += row // CHOICES * strides[0] + row % CHOICES * strides[1]
    x_codes, x_scale = quantise_rows(load_f32(x + source * strides[2], (source >= 0) & (source < INPUTS)))
    tl.store(codes + row * GROUPS * 32 + k, x_codes.to(tl.int8), group < GROUPS)
    whole = tl.sum(x_codes, 1, keep_dims=True)
    first_half = tl.sum(tl.where(k % 32 < 16, x_codes, 0.0), 1, keep_dims=True)
    factors += (row * GROUPS + group) * 4
    tl.store(factors, x_scale, group < GROUPS)
    tl.store(factors + 1, first_half, group < GROUPS)
    tl.store(factors + 2, whole - first_half, group < GROUPS)
    tl.store(factors + 3, whole, group < GROUPS)


@triton.jit
def add_piece(
    acc: tl.tensor, sums: tl.tensor, x_factors: tl.tensor, x_mask: tl.tensor,
    scales: tl.tensor, steps: tl.tensor, levels: tl.tensor, output: tl.tensor, group: tl.tensor, mask: tl.tensor,
    PIECE: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds a group, or the half of it that shares its factors. `x_factors` point to the first of each row's."""
    x_scale = tl.load(x_factors + group * 4, x_mask, 0.0)
    scale = factor_at(scales, steps, levels, output, group, PIECE, mask, GROUPS, BITS, SPAN, False)
    acc = tl.fma(sums.to(tl.float32), x_scale * scale, acc)
    if has_offsets(BITS, SPAN, levels is not None):
        x_sum = tl.load(x_factors + group * 4 + (3 if pieces_of(BITS) == 1 else 1 + PIECE), x_mask, 0.0)
        offset = factor_at(scales, steps, levels, output, group, PIECE, mask, GROUPS, BITS, SPAN, True)
        acc = tl.fma(-x_scale * x_sum, offset, acc)
    return acc


def rounded_for(x: Tensor, weights: Sequence[Quantised]) -> list[tuple[Tensor, Tensor]]:
    """For each weight, the codes and factors of x [tokens, choices, inputs]. Those with no order of their own share."""
    plain = _rounded(x, None) if any(w.order is None for w in weights) else None
    return [plain if plain is not None and w.order is None else _rounded(x, w.order) for w in weights]


def _rounded(x: Tensor, order: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, choices, inputs = x.shape
    rows, groups = tokens * choices, ceil_div(inputs, GROUP)
    codes = x.new_empty(rows, groups, GROUP, dtype=torch.int8)
    factors = x.new_empty(rows, groups, 4, dtype=torch.float32)
    if codes.numel():
        strides = x.stride(0), x.stride(1) if choices > 1 else 0, x.stride(2)  # one choice's would only add binaries
        _round_groups[rows, ceil_div(groups, _GROUPS_PER_PROGRAM)](
            codes, factors, x, strides, order, choices, inputs, _GROUPS_PER_PROGRAM, num_warps=2
        )
    return codes, factors

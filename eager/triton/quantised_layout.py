"""Reads the codes and the factors of a `Quantised` weight, in either form. A span of 0 means the symmetric form."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops import Quantised

from .tiles import contiguous, load_f32


def aligned(codes: Tensor) -> Tensor:
    """They are read by words."""
    return codes.clone() if codes.data_ptr() % 4 else codes


def weight_arguments(w: Quantised) -> tuple[object, ...]:
    """The kernels' arguments for one weight: codes, scales, steps, levels, bias, bits and span."""
    return aligned(w.codes), w.scales, w.steps, w.levels, contiguous(w.bias), w.codes.shape[2], w.span


def quantised_arguments(weights: Sequence[Quantised]) -> tuple[tuple[object, ...], ...]:
    """For a kernel that takes several weights: each of those arguments as a tuple, with an entry for each weight."""
    return tuple(zip(*map(weight_arguments, weights), strict=True))


@triton.jit
def quad_at(
    codes: tl.tensor, levels: tl.tensor, output: tl.tensor, group: tl.tensor, quad: tl.tensor, mask: tl.tensor,
    GROUPS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A word of four signed bytes: each a code's level, or the code less the middle one that its form subtracts."""
    words = codes.to(tl.pointer_type(tl.int32)) + (output // 16 * GROUPS + group) * (BITS * 16) + output % 16
    if BITS == 8:
        word = tl.load(words + quad * 16, mask, 0)
    elif BITS < 4:
        word = tl.load(words + quad // 4 * 16, mask, 0) >> (quad % 4 * 2) & 0x03030303
        if BITS == 3:
            word |= (tl.load(words + 2 * 16, mask, 0) >> quad & 0x01010101) << 2
    else:
        word = tl.load(words + quad % 4 * 16, mask, 0) >> (quad // 4 * 4) & 0x0F0F0F0F
        if BITS > 4:
            top = tl.load(words + (4 + quad * (BITS - 4) // 8) * 16, mask, 0)
            word |= (top >> (quad * (BITS - 4) % 8) & ((2 ** (BITS - 4) - 1) * 0x01010101)) << 4
    if levels is not None:
        looked_up = tl.zeros_like(word)
        for byte in tl.static_range(4):
            looked_up |= (tl.load(levels + (word >> 8 * byte & 15)).to(tl.int32) & 255) << 8 * byte
        word = looked_up
    elif (SPAN == 0 or BITS > 5) or BITS == 3:
        # The middle code is moved to 128, with no carry between bytes. Flipping the top bit then subtracts 128.
        word = (word + (128 - 2 ** (BITS - 1)) * 0x01010101) ^ -0x7F7F7F80
    return word


@triton.constexpr_function
def pieces_of(bits: int) -> int:
    """With 2, 3 or 6 bits, each half of a group has factors of its own."""
    return 2 if bits in (2, 3, 6) else 1


@triton.constexpr_function
def has_offsets(bits: int, span: int, has_levels: bool) -> bool:
    return span != 0 and not has_levels and bits not in (3, 6)


@triton.jit
def factor_at(
    scales: tl.tensor, steps: tl.tensor, levels: tl.tensor, output: tl.tensor, group: tl.tensor, piece: tl.tensor,
    mask: tl.tensor, GROUPS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, IS_OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scale or the offset of a piece of a group. A weight is its code times the scale, less any offset."""
    place, lane = output // 16 * GROUPS + group, output % 16
    if SPAN == 0:
        factor = load_f32(scales + place * 16 + lane, mask)
    else:
        FACTORS: tl.constexpr = 2 if levels is None else 1
        which = piece if BITS == 3 or BITS == 6 else IS_OFFSET * 1
        block = output // 16 * ((GROUPS + SPAN - 1) // SPAN) + group // SPAN
        factor = load_f32(scales + (block * FACTORS + which) * 16 + lane, mask)
        if BITS == 2:
            step = tl.load(steps + (place * 2 + piece) * 16 + lane, mask, 0).to(tl.int32)
            factor *= (step >> 4 * IS_OFFSET & 15).to(tl.float32)
        elif steps is not None:
            factor *= tl.load(steps + (place * FACTORS + which) * 16 + lane, mask, 0).to(tl.float32)
    return factor

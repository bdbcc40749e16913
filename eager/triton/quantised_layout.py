"""Reads the codes and the factors of a `Quantised` weight, in either form."""

from collections.abc import Sequence

import triton
import triton.language as tl

from graphswitch.ops import Quantised

from .tiles import contiguous, load_f32


def weight_arguments(w: Quantised) -> tuple[object, ...]:
    """The kernels' arguments for one weight: codes, scales, steps, levels, order, bias, bits and span."""
    return w.codes, w.scales, w.steps, w.levels, w.order, contiguous(w.bias), w.codes.shape[2], w.span


def quantised_arguments(weights: Sequence[Quantised]) -> tuple[tuple[object, ...], ...]:
    """For a kernel that takes several weights: each of those arguments as a tuple, with an entry for each weight."""
    return tuple(zip(*map(weight_arguments, weights), strict=True))


@triton.jit
def centred_codes_at(
    codes: tl.tensor, levels: tl.tensor, output: tl.tensor, k: tl.tensor, mask: tl.tensor,
    GROUPS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The codes of those outputs and inputs, less the middle code that their form subtracts, as float32."""
    quad = k // 4 % 8
    byte = codes + (output // 16 * GROUPS + k // 32) * (BITS * 64) + output % 16 * 4 + k % 4
    if BITS == 8:
        code = tl.load(byte + quad * 64, mask, 0).to(tl.int32)
    elif BITS < 4:
        code = tl.load(byte + quad // 4 * 64, mask, 0).to(tl.int32) >> (quad % 4 * 2).to(tl.int32) & 3
        if BITS == 3:
            code |= (tl.load(byte + 2 * 64, mask, 0).to(tl.int32) >> quad.to(tl.int32) & 1) << 2
    else:
        code = tl.load(byte + quad % 4 * 64, mask, 0).to(tl.int32) >> (quad // 4 * 4).to(tl.int32) & 15
        if BITS > 4:
            top = tl.load(byte + (4 + quad * (BITS - 4) // 8) * 64, mask, 0).to(tl.int32)
            code |= (top >> (quad * (BITS - 4) % 8).to(tl.int32) & 2 ** (BITS - 4) - 1) << 4
    if levels is not None:
        code = tl.load(levels + code).to(tl.int32)
    q = code.to(tl.float32)
    if (SPAN == 0 or BITS > 5) or BITS == 3:
        q -= 2 ** (BITS - 1)
    return q


@triton.jit
def factor_at(
    scales: tl.tensor, steps: tl.tensor, output: tl.tensor, group: tl.tensor, which: tl.tensor, mask: tl.tensor,
    GROUPS: tl.constexpr, SPAN: tl.constexpr, FACTORS: tl.constexpr = 2,
) -> tl.tensor:  # fmt: skip
    """In the affine form, a group's first or second factor."""
    lane, block = which * 16 + output % 16, output // 16 * ((GROUPS + SPAN - 1) // SPAN) + group // SPAN
    factor = load_f32(scales + block * (16 * FACTORS) + lane, mask)
    if steps is not None:
        factor *= tl.load(steps + (output // 16 * GROUPS + group) * (16 * FACTORS) + lane, mask, 0).to(tl.float32)
    return factor


@triton.jit
def half_factor_at(
    scales: tl.tensor, steps: tl.tensor, output: tl.tensor, group: tl.tensor, half: tl.tensor, mask: tl.tensor,
    GROUPS: tl.constexpr, SPAN: tl.constexpr, WHICH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With 2 bits, the first or second factor of half a group."""
    step = tl.load(steps + (output // 16 * GROUPS + group) * 32 + half * 16 + output % 16, mask, 0).to(tl.int32)
    return factor_at(scales, None, output, group, WHICH, mask, GROUPS, SPAN) * (step >> 4 * WHICH & 15).to(tl.float32)

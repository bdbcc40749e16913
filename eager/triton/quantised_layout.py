"""Reads the codes and the factors of a `Quantised` weight, in either form."""

import triton
import triton.language as tl

from graphswitch.ops import Quantised

from .tiles import contiguous, widened


def coded_parts(w: Quantised) -> tuple[object, ...]:
    """The kernels' arguments for one weight: codes, scales, steps, order, bias, bits and span."""
    return w.codes, w.scales, w.steps, w.order, contiguous(w.bias), w.codes.shape[2], w.span


@triton.jit
def codes_at(
    codes: tl.tensor, output: tl.tensor, k: tl.tensor, inside: tl.tensor, GROUPS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """As they are stored, for those outputs and inputs."""
    quad, byte = k // 4 % 8, codes + (output // 16 * GROUPS + k // 32) * (BITS * 64) + output % 16 * 4 + k % 4
    if BITS == 8:
        code = tl.load(byte + quad * 64, inside, 0).to(tl.int32)
    else:
        code = tl.load(byte + quad % 4 * 64, inside, 0).to(tl.int32) >> (quad // 4 * 4).to(tl.int32) & 15
        if BITS > 4:
            top = tl.load(byte + (4 + quad * (BITS - 4) // 8) * 64, inside, 0).to(tl.int32)
            code |= (top >> (quad * (BITS - 4) % 8).to(tl.int32) & 2 ** (BITS - 4) - 1) << 4
    return code.to(tl.float32)


@triton.jit
def factor_at(
    scales: tl.tensor, steps: tl.tensor, output: tl.tensor, group: tl.tensor, which: tl.tensor, inside: tl.tensor,
    GROUPS: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In the affine form, a group's first or second factor."""
    lane = which * 16 + output % 16
    factor = widened(scales + (output // 16 * ((GROUPS + SPAN - 1) // SPAN) + group // SPAN) * 32 + lane, inside)
    if steps is not None:
        factor *= tl.load(steps + (output // 16 * GROUPS + group) * 32 + lane, inside, 0).to(tl.float32)
    return factor

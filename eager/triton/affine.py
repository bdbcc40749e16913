"""Reads the codes and the factors of quantised weights, in either layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops.quantised import QuantisedWeight

from .tiles import cdiv, program, run_of, widened

_RUN = 256


def coded_parts(w: QuantisedWeight) -> tuple[object, ...]:
    """The codes, scales, steps, order, bias, bits and span. A `Quantised` weight has a span of 0."""
    steps, span, order = w[4:] or (None, 0, None)
    return w.codes, w.scales, steps, order, None if w.bias is None else w.bias.contiguous(), w.codes.shape[2], span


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
    """The first or the second of an `Affine` group."""
    lane = which * 16 + output % 16
    factor = widened(scales + (output // 16 * ((GROUPS + SPAN - 1) // SPAN) + group // SPAN) * 32 + lane, inside)
    if steps is not None:
        factor *= tl.load(steps + (output // 16 * GROUPS + group) * 32 + lane, inside, 0).to(tl.float32)
    return factor


@triton.jit
def _look_up_affine(
    out: tl.tensor, token_ids: tl.tensor, codes: tl.tensor, scales: tl.tensor, steps: tl.tensor, rows: tl.tensor,
    HIDDEN: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    GROUPS: tl.constexpr = (HIDDEN + 31) // 32
    row, k = tl.load(token_ids + program(0)), run_of(program(1), RUN)
    inside = (k < HIDDEN) & (row >= 0) & (row < rows)
    q = codes_at(codes, row, k, inside, GROUPS, BITS) - (BITS > 5) * 2 ** (BITS - 1)
    weights = q * factor_at(scales, steps, row, k // 32, k // 16 % 2 * (BITS == 6), inside, GROUPS, SPAN)
    if BITS != 6:
        weights -= factor_at(scales, steps, row, k // 32, 1, inside, GROUPS, SPAN)
    tl.store(out + program(0) * HIDDEN + k, tl.where(inside, weights, float("nan")), k < HIDDEN)


def affine_embedding(
    token_ids: Tensor, codes: Tensor, scales: Tensor, hidden: int, steps: Tensor | None, span: int
) -> Tensor:
    out = scales.new_empty(len(token_ids), hidden, dtype=torch.float32)
    if len(out):
        _look_up_affine[len(out), cdiv(hidden, _RUN)](
            out, token_ids.contiguous(), codes, scales, steps, 16 * len(codes), hidden, codes.shape[2], span, _RUN
        )
    return out

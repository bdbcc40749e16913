"""The codes are whole numbers that float16 holds exactly, so a group's product on tensor cores is exact."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops import Quantised

from .experts import COLUMNS, PLACES, places_of, routes
from .tiles import byte_codes, dot, program, run_of, widened

_TOKENS, _RUN = 16, 256


@triton.jit
def _codes(
    codes: tl.tensor, output: tl.tensor, k: tl.tensor, inside: tl.tensor, GROUPS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Less their offset, for those outputs and inputs."""
    row = (output // 16 * GROUPS + k // 32) * BITS + k // 4 % BITS
    code = tl.load(codes + row * 64 + output % 16 * 4 + k % 4, inside, 0).to(tl.int32)
    if BITS == 4:
        code = tl.where(k % 32 < 16, code & 15, code >> 4)
    return (code - 2 ** (BITS - 1)).to(tl.float32)


@triton.jit
def _multiply(
    out: tl.tensor, rows: tl.tensor, step: tl.tensor, is_real: tl.tensor, expert: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`out` and `rows` point to the starts of rows [places, 1]."""
    GROUPS: tl.constexpr = (INPUTS + 31) // 32
    column = run_of(program(1), COLUMNS)[None, :]
    output, inside = expert * ((OUTPUTS + 15) // 16 * 16) + column, column < OUTPUTS
    total = tl.zeros((rows.shape[0], COLUMNS), tl.float32)
    for group in range(GROUPS):
        k = run_of(group, 32)
        rounded, unit = byte_codes(widened(rows + k[None, :] * step, is_real & (k[None, :] < INPUTS)))
        weights = _codes(codes, output, k[:, None], inside, GROUPS, BITS)
        sums = dot(rounded.to(tl.float16), weights.to(tl.float16), tl.zeros(total.shape, tl.float32))
        total += sums * (unit * widened(scales + (output // 16 * GROUPS + group) * 16 + output % 16, inside))
    if bias is not None:
        total += widened(bias + expert * OUTPUTS + column, inside)
    tl.store(out + column, total, is_real & inside)


@triton.jit(do_not_specialize=["tokens"])
def _plain(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, strides: tl.tuple, tokens: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = run_of(program(0), TOKENS)[:, None]
    _multiply(
        out + token * out_stride, x + token * strides[0], strides[1], token < tokens, 0,
        codes, scales, bias, OUTPUTS, INPUTS, BITS, COLUMNS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["experts"])
def _by_expert(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, strides: tl.tuple, order: tl.tensor, starts: tl.tensor,
    experts: tl.tensor, CHOICES: tl.constexpr, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    expert, place = places_of(order, starts, experts, PLACES)
    if tl.max(place) >= 0:
        _multiply(
            out + place * out_stride, x + place // CHOICES * strides[0] + place % CHOICES * strides[1], strides[2],
            place >= 0, expert, codes, scales, bias, OUTPUTS, INPUTS, BITS, COLUMNS,
        )  # fmt: skip


def _arguments(weight: Quantised, inputs: int) -> tuple[object, ...]:
    bias = None if weight.bias is None else weight.bias.contiguous()
    return weight.codes, weight.scales, bias, weight.outputs, inputs, weight.codes.shape[2]


def variant(first: Tensor, weights: Sequence[Quantised] | Tensor, *_: object) -> int:
    return (weights if isinstance(weights, Tensor) else weights[0].codes).shape[2]


def quantised_linear(x: Tensor, weights: Sequence[Quantised], float32: bool) -> Tensor:
    widths = [weight.outputs for weight in weights]
    out = x.new_empty(len(x), sum(widths), dtype=torch.float32 if float32 else x.dtype)
    for part, weight in zip(out.split(widths, 1), weights, strict=True):
        if len(x):
            _plain[triton.cdiv(len(x), _TOKENS), triton.cdiv(weight.outputs, COLUMNS)](
                part, out.shape[1], x, x.stride(), len(x), *_arguments(weight, x.shape[1]), _TOKENS, COLUMNS
            )
    return out


def quantised_routed_linear(x: Tensor, weights: Sequence[Quantised], experts: Tensor | None, parts: int) -> Tensor:
    out, launches = routes(x, [(weight.matrices, weight.outputs) for weight in weights], experts, parts)
    for weight, (grid, *arguments) in zip(weights, launches, strict=True):
        if out.numel():
            _by_expert[grid](
                *arguments, weight.matrices, out.shape[1], *_arguments(weight, x.shape[2]), PLACES, COLUMNS,
                maxnreg=128,  # left to itself, the assembler takes fewer registers, and spills
            )  # fmt: skip
    return out


@triton.jit
def _look_up(
    out: tl.tensor, token_ids: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    HIDDEN: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    GROUPS: tl.constexpr = (HIDDEN + 31) // 32
    row, k = tl.load(token_ids + program(0)), run_of(program(1), RUN)
    inside = (k < HIDDEN) & (row >= 0) & (row < rows)
    scale = tl.load(scales + (row // 16 * GROUPS + k // 32) * 16 + row % 16, inside, float("nan")).to(tl.float32)
    tl.store(out + program(0) * HIDDEN + k, _codes(codes, row, k, inside, GROUPS, BITS) * scale, k < HIDDEN)


def quantised_embedding(token_ids: Tensor, codes: Tensor, scales: Tensor, hidden: int) -> Tensor:
    out = scales.new_empty(len(token_ids), hidden, dtype=torch.float32)
    if len(out):
        _look_up[len(out), triton.cdiv(hidden, _RUN)](
            out, token_ids.contiguous(), codes, scales, 16 * len(codes), hidden, codes.shape[2], _RUN
        )
    return out

"""The codes are whole numbers that float16 holds exactly, so a group's product on tensor cores is exact."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops import Quantised
from graphswitch.ops.quantised import GROUP

from .experts import COLUMNS, PLACES, places_of, routes
from .splitting import FEW_TOKENS, PROGRAMS, Split
from .tiles import byte_codes, dot, program, run_of, widened

_TOKENS, _MANY_TOKENS, _RUN = 16, 64, 256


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
    rows: tl.tensor, step: tl.tensor, is_real: tl.tensor, output: tl.tensor, inside: tl.tensor, first: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, STEPS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum over so many groups, from the `first`. `rows` point to the starts of rows [places, 1]."""
    GROUPS: tl.constexpr = (INPUTS + 31) // 32
    total = tl.zeros((rows.shape[0], output.shape[1]), tl.float32)
    for index in range(STEPS):
        k, is_held = run_of(first + index, 32), inside & (first + index < GROUPS)
        rounded, unit = byte_codes(widened(rows + k[None, :] * step, is_real & (k[None, :] < INPUTS)))
        weights = _codes(codes, output, k[:, None], is_held, GROUPS, BITS)
        sums = dot(rounded.to(tl.float16), weights.to(tl.float16), tl.zeros(total.shape, tl.float32))
        scale = widened(scales + (output // 16 * GROUPS + first + index) * 16 + output % 16, is_held)
        total = tl.fma(sums, unit * scale, total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _plain(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, tokens: tl.tensor,
    codes: tl.tuple, scales: tl.tuple, biases: tl.tuple, BITS: tl.constexpr,
    TILES: tl.constexpr, STARTS: tl.constexpr, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    PARTS: tl.constexpr, STEPS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, tile = run_of(program(0) % tl.cdiv(tokens, TOKENS), TOKENS)[:, None], program(0) // tl.cdiv(tokens, TOKENS)
    for i in tl.static_range(len(codes)):
        if (tile >= TILES[i]) & (tile < TILES[i + 1]):
            column, total = run_of(tile - TILES[i], COLUMNS)[None, :], tl.zeros((TOKENS, COLUMNS), tl.float32)
            inside = column < STARTS[i + 1] - STARTS[i]
            for turn in range(PARTS):
                part = program(1) + turn
                share = _multiply(
                    x + token * strides[0], strides[1], token < tokens, column, inside, part * STEPS,
                    codes[i], scales[i], STEPS, INPUTS, BITS[i],
                )  # fmt: skip
                if biases[i] is not None:
                    share += widened(biases[i] + column, inside & (part == 0))
                total += share
            tl.store(out + (program(1) * tokens + token) * WIDTH + STARTS[i] + column, total, (token < tokens) & inside)


@triton.jit(do_not_specialize=["experts"])
def _by_expert(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, strides: tl.tuple, order: tl.tensor, starts: tl.tensor,
    experts: tl.tensor, CHOICES: tl.constexpr, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, BITS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    expert, place = places_of(order, starts, experts, PLACES)
    if tl.max(place) >= 0:
        column = run_of(program(1), COLUMNS)[None, :]
        total = _multiply(
            x + place // CHOICES * strides[0] + place % CHOICES * strides[1], strides[2], place >= 0,
            expert * ((OUTPUTS + 15) // 16 * 16) + column, column < OUTPUTS, 0,
            codes, scales, (INPUTS + 31) // 32, INPUTS, BITS,
        )  # fmt: skip
        if bias is not None:
            total += widened(bias + expert * OUTPUTS + column, column < OUTPUTS)
        tl.store(out + place * out_stride + column, total, (place >= 0) & (column < OUTPUTS))


def _arguments(weight: Quantised) -> tuple[object, ...]:
    return weight.codes, weight.scales, None if weight.bias is None else weight.bias.contiguous(), weight.codes.shape[2]


def variant(first: Tensor, *_: object) -> int:
    """The tokens in a tile of a plain product. A group's sum is exact, so the tile changes no bit."""
    return _MANY_TOKENS if first.ndim == 2 and len(first) > FEW_TOKENS else _TOKENS


def quantised_linear(x: Tensor, weights: Sequence[Quantised], float32: bool) -> Tensor:
    # One program has too few bytes in flight to keep its SM busy, so there are several for each.
    split = Split.of([weight.outputs for weight in weights], COLUMNS, triton.cdiv(x.shape[1], GROUP), 4 * PROGRAMS)
    out = x.new_empty(len(x), split.first_outputs[-1], dtype=torch.float32 if float32 else x.dtype)

    def launch(grid: tuple[int, int], into: Tensor, parts: int) -> None:
        _plain[grid](
            into, x, x.stride(), len(x), *zip(*map(_arguments, weights), strict=True), *split[:2], out.shape[1],
            x.shape[1], parts, split.steps, variant(x), COLUMNS, maxnreg=255,
        )  # fmt: skip

    split.run(out, variant(x), launch)
    return out


def quantised_routed_linear(x: Tensor, weights: Sequence[Quantised], experts: Tensor | None, parts: int) -> Tensor:
    out, launches = routes(x, [(weight.matrices, weight.outputs) for weight in weights], experts, parts)
    for weight, (grid, *arguments) in zip(weights, launches, strict=True):
        if out.numel():
            _by_expert[grid](
                *arguments, weight.matrices, out.shape[1], *_arguments(weight), weight.outputs, x.shape[2],
                PLACES, COLUMNS,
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

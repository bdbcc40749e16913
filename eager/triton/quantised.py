"""Quantised matmuls in tiles, where a group is one matmul of bytes on tensor cores, and the quantised embedding."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops import Dense
from graphswitch.ops.quantised import GROUP, TILE, Quantised
from graphswitch.ops.runtime.integers import ceil_div

from . import quantised_gemv
from .experts import COLUMNS, PLACES, expert_and_places, plan_launches
from .matmul import triton_matmul
from .quantised_input import add_piece, rounded_for
from .quantised_layout import aligned, factor_at, has_offsets, pieces_of, quad_at, quantised_arguments, weight_arguments
from .splitting import FEW_TOKENS, PROGRAMS, Split
from .tiles import load_f32, program_id, tile_range

_TOKENS, _MANY_TOKENS = 16, 64  # in a tile
_BLOCK = 256


@triton.jit
def _bytes_of(words: tl.tensor) -> tl.tensor:
    """[outputs, 8 quads] as [32 inputs, outputs]. Each word's bytes stay in its thread."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(words.shape[0], 32).trans()


@triton.jit
def _multiply(
    x_codes: tl.tensor, x_factors: tl.tensor, row: tl.tensor, is_real: tl.tensor, output: tl.tensor, mask: tl.tensor,
    first: tl.tensor, codes: tl.tensor, scales: tl.tensor, steps: tl.tensor, levels: tl.tensor,
    BITS: tl.constexpr, SPAN: tl.constexpr, STEPS: tl.constexpr, GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum over STEPS groups, from the `first`, for the input's rows [places, 1] and the outputs [columns]."""
    quad = tl.arange(0, 8)[None, :]
    acc = tl.zeros((row.shape[0], output.shape[0]), tl.float32)
    for index in range(STEPS):
        group = first + index
        x_mask, is_valid = is_real & (group < GROUPS), mask & (group < GROUPS)
        x_tile = tl.load(x_codes + (row * GROUPS + group) * 32 + tl.arange(0, 32)[None, :], x_mask, 0)
        words = quad_at(codes, levels, output[:, None], group, quad, is_valid[:, None], GROUPS, BITS, SPAN)
        for piece in tl.static_range(pieces_of(BITS)):
            own_words = words if pieces_of(BITS) == 1 else tl.where(quad // 4 == piece, words, 0)
            acc = add_piece(
                acc, tl.dot(x_tile, _bytes_of(own_words), out_dtype=tl.int32), x_factors + row * GROUPS * 4, x_mask,
                scales, steps, levels, output[None, :], group, is_valid[None, :], piece, GROUPS, BITS, SPAN,
            )  # fmt: skip
    return acc


@Launchable
@triton.jit(do_not_specialize=["tokens"])
def _plain(
    out: tl.tensor, tokens: tl.tensor, x_codes: tl.tuple, x_factors: tl.tuple,
    codes: tl.tuple, scales: tl.tuple, steps: tl.tuple, levels: tl.tuple, biases: tl.tuple,
    BITS: tl.constexpr, SPANS: tl.constexpr, TILES: tl.constexpr, STARTS: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, PARTS: tl.constexpr, STEPS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, tile = (
        tile_range(program_id(0) % tl.cdiv(tokens, TOKENS), TOKENS)[:, None],
        program_id(0) // tl.cdiv(tokens, TOKENS),
    )
    for i in tl.static_range(len(codes)):
        if (tile >= TILES[i]) & (tile < TILES[i + 1]):
            column, acc = tile_range(tile - TILES[i], COLUMNS), tl.zeros((TOKENS, COLUMNS), tl.float32)
            mask = column < STARTS[i + 1] - STARTS[i]
            for turn in range(PARTS):
                part = program_id(1) + turn
                partial = _multiply(
                    x_codes[i], x_factors[i], token, token < tokens, column, mask, part * STEPS,
                    codes[i], scales[i], steps[i], levels[i], BITS[i], SPANS[i], STEPS, GROUPS,
                )  # fmt: skip
                if biases[i] is not None:
                    partial += load_f32(biases[i] + column, mask & (part == 0))[None, :]
                acc += partial
            row = out + (program_id(1) * tokens + token) * WIDTH + STARTS[i]
            tl.store(row + column[None, :], acc, (token < tokens) & mask[None, :])


@Launchable
@triton.jit(do_not_specialize=["experts"])
def _by_expert(
    out: tl.tensor, out_stride: tl.tensor, places: tl.tensor, starts: tl.tensor, experts: tl.tensor,
    x_codes: tl.tensor, x_factors: tl.tensor, codes: tl.tensor, scales: tl.tensor, steps: tl.tensor,
    levels: tl.tensor, bias: tl.tensor, BITS: tl.constexpr, SPAN: tl.constexpr, PLACES_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr, GROUPS: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    expert, place = expert_and_places(places, starts, experts, PLACES)
    if tl.max(place) >= 0:
        column = tile_range(program_id(1), COLUMNS)
        acc = _multiply(
            x_codes, x_factors, place // PLACES_PER_ROW, place >= 0,
            expert * ((OUTPUTS + 15) // 16 * 16) + column, column < OUTPUTS, 0,
            codes, scales, steps, levels, BITS, SPAN, GROUPS, GROUPS,
        )  # fmt: skip
        if bias is not None:
            acc += load_f32(bias + expert * OUTPUTS + column, column < OUTPUTS)[None, :]
        tl.store(out + place * out_stride + column[None, :], acc, (place >= 0) & (column < OUTPUTS)[None, :])


def _tokens_in_a_tile(x: Tensor) -> int:
    """A group's sum is exact, so the tile changes no bit."""
    return _MANY_TOKENS if len(x) > FEW_TOKENS else _TOKENS


def variant(first: Tensor, *_: object) -> object:
    if first.ndim != 2:  # only `quantised_linear` has variants
        return None
    return _tokens_in_a_tile(first), quantised_gemv.suits(first, ())


def quantised_linear(x: Tensor, weights: Sequence[Any], float32: bool) -> Tensor:
    if any(isinstance(weight, Dense) for weight in weights):
        parts = [_dense(x, w, float32) if isinstance(w, Dense) else quantised_linear(x, [w], float32) for w in weights]
        return torch.cat(parts, dim=1)
    # One program has too few bytes in flight to keep its SM busy, so there are several for each.
    groups = ceil_div(x.shape[1], GROUP)
    split = Split.of(tuple(w.outputs for w in weights), COLUMNS, groups, 4 * PROGRAMS)
    out = x.new_empty(len(x), split.first_outputs[-1], dtype=torch.float32 if float32 else x.dtype)
    operands = *zip(*rounded_for(x[:, None], weights), strict=True), *quantised_arguments(weights)
    if quantised_gemv.suits(x, weights):
        quantised_gemv.gemv(out, x.shape[1], operands, split, COLUMNS)
        return out

    def launch(grid: tuple[int, int], into: Tensor, parts: int) -> None:
        _plain[grid](
            into, len(x), *operands, split.first_tiles, split.first_outputs,
            out.shape[1], groups, parts, split.steps, _tokens_in_a_tile(x), COLUMNS, maxnreg=255,
            num_warps=8 if len(x) > FEW_TOKENS else 4,
        )  # fmt: skip

    split.run(out, _tokens_in_a_tile(x), launch)
    return out


def _dense(x: Tensor, weight: Dense, float32: bool) -> Tensor:
    out = x.new_empty(len(x), len(weight.matrix), dtype=torch.float32 if float32 else x.dtype)
    triton_matmul(out, x, [weight])
    return out


def quantised_routed_linear(x: Tensor, weights: Sequence[Quantised], experts: Tensor | None, parts: int) -> Tensor:
    out, launches = plan_launches(x, [(weight.matrices, weight.outputs) for weight in weights], experts, parts)
    for weight, rounded, launch in zip(weights, rounded_for(x, weights), launches, strict=True):
        grid, columns, out_stride, _, _, places, starts = launch
        if out.numel():
            _by_expert[grid](
                columns, out_stride, places, starts, weight.matrices, *rounded, *weight_arguments(weight),
                out.shape[1] // x.shape[1], weight.outputs, ceil_div(x.shape[2], GROUP), PLACES, COLUMNS,
                maxnreg=168,  # left to itself, the assembler takes fewer registers, and spills
            )  # fmt: skip
    return out


@Launchable
@triton.jit
def _look_up(
    out: tl.tensor, token_ids: tl.tensor, codes: tl.tensor, scales: tl.tensor, steps: tl.tensor, levels: tl.tensor,
    rows: tl.tensor, HIDDEN: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token id out of range gives NaN."""
    GROUPS: tl.constexpr = (HIDDEN + 31) // 32
    row, k = tl.load(token_ids + program_id(0)), tile_range(program_id(1), BLOCK)
    mask = (k < HIDDEN) & (row >= 0) & (row < rows)
    group, quad, piece = k // 32, (k // 4 % 8).to(tl.int32), k // 16 % 2
    word = quad_at(codes, levels, row, group, quad, mask, GROUPS, BITS, SPAN)
    weights = (word >> (k % 4 * 8).to(tl.int32)).to(tl.int8).to(tl.float32)
    weights *= factor_at(scales, steps, levels, row, group, piece, mask, GROUPS, BITS, SPAN, False)
    if has_offsets(BITS, SPAN, levels is not None):
        weights -= factor_at(scales, steps, levels, row, group, piece, mask, GROUPS, BITS, SPAN, True)
    tl.store(out + program_id(0) * HIDDEN + k, tl.where(mask, weights, float("nan")), k < HIDDEN)


def quantised_embedding(
    token_ids: Tensor,
    codes: Tensor,
    scales: Tensor,
    hidden: int,
    steps: Tensor | None,
    span: int,
    levels: Tensor | None,
) -> Tensor:
    out = scales.new_empty(len(token_ids), hidden, dtype=torch.float32)
    if len(out):
        _look_up[len(out), ceil_div(hidden, _BLOCK)](
            out,
            token_ids.contiguous(),
            aligned(codes),
            scales,
            steps,
            levels,
            TILE * len(codes),
            hidden,
            codes.shape[2],
            span,
            _BLOCK,
        )
    return out

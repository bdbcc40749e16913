"""The codes are whole numbers that float16 holds exactly, so a group's matmul on tensor cores is exact."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops import Dense
from graphswitch.ops.quantised import GROUP, TILE, Quantised
from graphswitch.ops.runtime.integers import ceil_div

from . import quantised_gemv
from .experts import COLUMNS, PLACES, expert_and_places, plan_launches
from .matmul import triton_matmul
from .quantised_layout import centred_codes_at, factor_at, half_factor_at, quantised_arguments, weight_arguments
from .splitting import FEW_TOKENS, PROGRAMS, Split
from .tiles import dot, load_f32, program_id, quantise_rows, tile_range

_TOKENS, _MANY_TOKENS = 16, 64  # in a tile
_BLOCK = 256


@triton.jit
def _group_dot(x_codes: tl.tensor, q: tl.tensor) -> tl.tensor:
    return dot(x_codes.to(tl.float16), q.to(tl.float16), tl.zeros((x_codes.shape[0], q.shape[1]), tl.float32))


@triton.jit
def _multiply(
    rows: tl.tensor, step: tl.tensor, is_real: tl.tensor, output: tl.tensor, mask: tl.tensor, first: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, steps: tl.tensor, levels: tl.tensor, order: tl.tensor,
    BITS: tl.constexpr, SPAN: tl.constexpr, STEPS: tl.constexpr, INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum over STEPS groups, from the `first`. `rows` point to the starts of rows [places, 1].

    A span of 0 means the symmetric form.
    """
    GROUPS: tl.constexpr = (INPUTS + 31) // 32
    acc = tl.zeros((rows.shape[0], output.shape[1]), tl.float32)
    for index in range(STEPS):
        group = first + index
        k, is_valid = tile_range(group, 32), mask & (group < GROUPS)
        source = k if order is None else tl.load(order + k, k < INPUTS, -1)
        x_codes, x_scale = quantise_rows(
            load_f32(rows + source[None, :] * step, is_real & ((source >= 0) & (source < INPUTS))[None, :])
        )
        q = centred_codes_at(codes, levels, output, k[:, None], is_valid, GROUPS, BITS, SPAN)
        if SPAN == 0:
            scale = load_f32(scales + (output // 16 * GROUPS + group) * 16 + output % 16, is_valid)
            acc = tl.fma(_group_dot(x_codes, q), x_scale * scale, acc)
        elif levels is not None:
            scale = factor_at(scales, steps, output, group, 0, is_valid, GROUPS, SPAN, 1)
            acc = tl.fma(_group_dot(x_codes, q), x_scale * scale, acc)
        elif BITS == 2:
            for half in tl.static_range(2):
                half_x = tl.where(k[None, :] // 16 % 2 == half, x_codes, 0.0)
                scale = half_factor_at(scales, steps, output, group, half, is_valid, GROUPS, SPAN, 0)
                acc = tl.fma(_group_dot(half_x, q), x_scale * scale, acc)
                offsets = half_factor_at(scales, steps, output, group, half, is_valid, GROUPS, SPAN, 1)
                acc = tl.fma(-x_scale * tl.sum(half_x, 1, keep_dims=True), offsets, acc)
        elif BITS == 3 or BITS == 6:
            for half in tl.static_range(2):
                sums = _group_dot(x_codes, tl.where(k[:, None] // 16 % 2 == half, q, 0.0))
                acc = tl.fma(sums, x_scale * factor_at(scales, steps, output, group, half, is_valid, GROUPS, SPAN), acc)
        else:
            acc = tl.fma(
                _group_dot(x_codes, q),
                x_scale * factor_at(scales, steps, output, group, 0, is_valid, GROUPS, SPAN),
                acc,
            )
            offsets = factor_at(scales, steps, output, group, 1, is_valid, GROUPS, SPAN)
            acc = tl.fma(-x_scale * tl.sum(x_codes, 1, keep_dims=True), offsets, acc)
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _plain(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, tokens: tl.tensor,
    codes: tl.tuple, scales: tl.tuple, steps: tl.tuple, levels: tl.tuple, orders: tl.tuple, biases: tl.tuple,
    BITS: tl.constexpr, SPANS: tl.constexpr,
    TILES: tl.constexpr, STARTS: tl.constexpr, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    PARTS: tl.constexpr, STEPS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, tile = (
        tile_range(program_id(0) % tl.cdiv(tokens, TOKENS), TOKENS)[:, None],
        program_id(0) // tl.cdiv(tokens, TOKENS),
    )
    for i in tl.static_range(len(codes)):
        if (tile >= TILES[i]) & (tile < TILES[i + 1]):
            column, acc = tile_range(tile - TILES[i], COLUMNS)[None, :], tl.zeros((TOKENS, COLUMNS), tl.float32)
            mask = column < STARTS[i + 1] - STARTS[i]
            for turn in range(PARTS):
                part = program_id(1) + turn
                partial = _multiply(
                    x + token * strides[0], strides[1], token < tokens, column, mask, part * STEPS,
                    codes[i], scales[i], steps[i], levels[i], orders[i], BITS[i], SPANS[i], STEPS, INPUTS,
                )  # fmt: skip
                if biases[i] is not None:
                    partial += load_f32(biases[i] + column, mask & (part == 0))
                acc += partial
            tl.store(out + (program_id(1) * tokens + token) * WIDTH + STARTS[i] + column, acc, (token < tokens) & mask)


@triton.jit(do_not_specialize=["experts"])
def _by_expert(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, strides: tl.tuple, places: tl.tensor, starts: tl.tensor,
    experts: tl.tensor, CHOICES: tl.constexpr, codes: tl.tensor, scales: tl.tensor, steps: tl.tensor,
    levels: tl.tensor, order: tl.tensor, bias: tl.tensor, BITS: tl.constexpr, SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    expert, place = expert_and_places(places, starts, experts, PLACES)
    if tl.max(place) >= 0:
        column = tile_range(program_id(1), COLUMNS)[None, :]
        acc = _multiply(
            x + place // CHOICES * strides[0] + place % CHOICES * strides[1], strides[2], place >= 0,
            expert * ((OUTPUTS + 15) // 16 * 16) + column, column < OUTPUTS, 0,
            codes, scales, steps, levels, order, BITS, SPAN, (INPUTS + 31) // 32, INPUTS,
        )  # fmt: skip
        if bias is not None:
            acc += load_f32(bias + expert * OUTPUTS + column, column < OUTPUTS)
        tl.store(out + place * out_stride + column, acc, (place >= 0) & (column < OUTPUTS))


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
    split = Split.of(tuple(w.outputs for w in weights), COLUMNS, ceil_div(x.shape[1], GROUP), 4 * PROGRAMS)
    out = x.new_empty(len(x), split.first_outputs[-1], dtype=torch.float32 if float32 else x.dtype)
    if quantised_gemv.suits(x, weights):
        quantised_gemv.gemv(out, x, weights, split, COLUMNS)
        return out

    def launch(grid: tuple[int, int], into: Tensor, parts: int) -> None:
        _plain[grid](
            into, x, x.stride(), len(x), *quantised_arguments(weights), split.first_tiles, split.first_outputs,
            out.shape[1], x.shape[1], parts, split.steps, _tokens_in_a_tile(x), COLUMNS, maxnreg=255,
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
    for weight, (grid, *arguments) in zip(weights, launches, strict=True):
        if out.numel():
            _by_expert[grid](
                *arguments, weight.matrices, out.shape[1], *weight_arguments(weight), weight.outputs, x.shape[2],
                PLACES, COLUMNS,
                maxnreg=168,  # left to itself, the assembler takes fewer registers, and spills
            )  # fmt: skip
    return out


@triton.jit
def _look_up(
    out: tl.tensor, token_ids: tl.tensor, codes: tl.tensor, scales: tl.tensor, steps: tl.tensor, levels: tl.tensor,
    rows: tl.tensor, HIDDEN: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token id out of range gives NaN."""
    GROUPS: tl.constexpr = (HIDDEN + 31) // 32
    row, k = tl.load(token_ids + program_id(0)), tile_range(program_id(1), BLOCK)
    mask = (k < HIDDEN) & (row >= 0) & (row < rows)
    q = centred_codes_at(codes, levels, row, k, mask, GROUPS, BITS, SPAN)
    if SPAN == 0:
        weights = q * load_f32(scales + (row // 16 * GROUPS + k // 32) * 16 + row % 16, mask)
    elif levels is not None:
        weights = q * factor_at(scales, steps, row, k // 32, 0, mask, GROUPS, SPAN, 1)
    elif BITS == 2:
        weights = q * half_factor_at(scales, steps, row, k // 32, k // 16 % 2, mask, GROUPS, SPAN, 0)
        weights -= half_factor_at(scales, steps, row, k // 32, k // 16 % 2, mask, GROUPS, SPAN, 1)
    elif BITS == 3 or BITS == 6:
        weights = q * factor_at(scales, steps, row, k // 32, k // 16 % 2, mask, GROUPS, SPAN)
    else:
        weights = q * factor_at(scales, steps, row, k // 32, 0, mask, GROUPS, SPAN)
        weights -= factor_at(scales, steps, row, k // 32, 1, mask, GROUPS, SPAN)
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
            codes,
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

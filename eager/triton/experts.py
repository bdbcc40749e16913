"""A grouped matmul. The tokens' choices are sorted by expert on the device, and a program takes a tile of one expert's.

So an expert that no token has chosen is never read.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops import Dense
from graphswitch.ops.runtime.integers import ceil_div, next_power_of_2

from .tiles import contiguous, dot, find_row, load_f32, program_id, tile_range, warps_for

PLACES, COLUMNS = 32, 64  # of a tile
_BLOCK = 1024


@triton.jit
def expert_and_places(order: tl.tensor, starts: tl.tensor, experts: tl.tensor, PLACES: tl.constexpr) -> tl.tuple:
    """This program's expert, and its tile of places [PLACES, 1], padded with -1. A place is one choice of a token."""
    tile = program_id(0) + tl.load(starts) // PLACES
    expert = find_row(tile, starts, experts, 1, PLACES)
    first, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    at = first + tile_range(tile - first // PLACES - expert, PLACES)[:, None]
    return expert, tl.load(order + at, (at >= first) & (at < end), -1)


@Launchable
@triton.jit(do_not_specialize=["experts"])
def _routed(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_strides: tl.tuple, order: tl.tensor, starts: tl.tensor,
    matrices: tl.tensor, strides: tl.tuple, biases: tl.tensor, experts: tl.tensor, CHOICES: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, place = expert_and_places(order, starts, experts, PLACES)
    if tl.max(place) >= 0:
        column = tile_range(program_id(1), COLUMNS)[None, :]
        rows = x + place // CHOICES * x_strides[0] + place % CHOICES * x_strides[1]
        weights = matrices + expert * strides[0] + column * strides[1]
        acc = tl.zeros((PLACES, COLUMNS), tl.float32)
        for step in range(tl.cdiv(INPUTS, DEPTH)):
            k = tile_range(step, DEPTH)
            x_tile = tl.load(rows + k[None, :] * x_strides[2], (place >= 0) & (k[None, :] < INPUTS), 0.0)
            w_tile = tl.load(weights + k[:, None] * strides[2], (column < OUTPUTS) & (k[:, None] < INPUTS), 0.0)
            acc = dot(x_tile, w_tile, acc)
        if biases is not None:
            acc += load_f32(biases + expert * OUTPUTS + column, column < OUTPUTS)
        tl.store(out + place * out_stride + column, acc, (place >= 0) & (column < OUTPUTS))


def plan_launches(
    x: Tensor, stacks: Sequence[tuple[int, ...]], experts: Tensor | None, parts: int
) -> tuple[Tensor, list[tuple[Any, ...]]]:
    """The output, and for each stack of (experts, outputs) the grid and a kernel's first six arguments."""
    tokens, choices = (x if experts is None else experts).shape[:2]
    size = len(stacks) // parts  # stacks in each part
    count = sum(stacked for stacked, _ in stacks[:size])
    widths = [outputs for _, outputs in stacks[::size]]
    out = x.new_zeros(tokens, choices, sum(widths))  # an expert out of range gives zeros
    chosen = torch.arange(choices, device=x.device).repeat(tokens) if experts is None else experts.flatten()
    chosen, order = chosen.sort(stable=True)
    starts = torch.searchsorted(chosen, torch.arange(count + 1, device=x.device))
    launches: list[tuple[Any, ...]] = []
    for part, columns in enumerate(out.split(widths, 2)):
        first = 0
        for stacked, outputs in stacks[part * size : (part + 1) * size]:
            grid = tokens * choices // PLACES + stacked + 1, ceil_div(outputs, COLUMNS)
            strides = x.expand(-1, choices, -1).stride()
            launches.append((grid, columns, out.shape[2], x, strides, order, starts[first:]))
            first += stacked
    return out, launches


def routed_linear(x: Tensor, weights: Sequence[Dense], experts: Tensor | None, parts: int) -> Tensor:
    out, launches = plan_launches(x, [weight.matrix.shape[:2] for weight in weights], experts, parts)
    for (matrix, bias), (grid, *arguments) in zip(weights, launches, strict=True):
        if out.numel() and matrix.shape[0] * matrix.shape[1]:
            _routed[grid](
                *arguments, matrix, matrix.stride(), contiguous(bias), len(matrix),
                out.shape[1], *matrix.shape[1:], PLACES, COLUMNS, 128 // x.itemsize, num_warps=4, num_stages=4,
            )  # fmt: skip
    return out


@Launchable
@triton.jit
def _combine(
    out: tl.tensor, y: tl.tensor, strides: tl.tuple, weights: tl.tensor, shared: tl.tensor,
    CHOICES: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program_id(0), tile_range(program_id(1), BLOCK)
    acc, y = tl.zeros((BLOCK,), tl.float32), y + token * strides[0] + column * strides[2]
    for choice in range(CHOICES):
        acc += load_f32(y, column < HIDDEN) * tl.load(weights + token * CHOICES + choice)
        y += strides[1]
    if shared is not None:
        acc += load_f32(shared + token * HIDDEN + column, column < HIDDEN)
    tl.store(out + token * HIDDEN + column, acc, column < HIDDEN)


def combine_experts(y: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    tokens, choices, hidden = y.shape
    out = weights.new_empty(tokens, hidden)
    if out.numel():
        _combine[tokens, ceil_div(hidden, _BLOCK)](
            out, y, y.stride(), weights.contiguous(), contiguous(shared),
            choices, hidden, _BLOCK, num_warps=warps_for(_BLOCK),
        )  # fmt: skip
    return out


@Launchable
@triton.jit
def _reweigh(
    out: tl.tensor, weights: tl.tensor, experts: tl.tensor, floor: tl.tensor, scale: tl.tensor, scales: tl.tensor,
    COUNT: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    mask, place = tile_range(0, WIDTH) < CHOICES, program_id(0) * CHOICES + tile_range(0, WIDTH)
    shares = load_f32(weights + place, mask)
    shares = tl.div_rn(shares, tl.sum(shares) + floor) * scale
    if scales is not None:
        expert = tl.load(experts + place, mask, -1)
        shares *= load_f32(scales + expert, (expert >= 0) & (expert < COUNT))
    tl.store(out + place, shares, mask)


def reweigh_experts(weights: Tensor, experts: Tensor, floor: float, scale: float, scales: Tensor | None) -> Tensor:
    out, (tokens, choices) = weights.new_empty(weights.shape), weights.shape
    if out.numel():
        table = (None, 0) if scales is None else (scales.contiguous(), len(scales))
        _reweigh[(tokens,)](
            out, weights.contiguous(), experts.contiguous(), float(floor), float(scale), *table, choices,
            next_power_of_2(choices), num_warps=1,
        )  # fmt: skip
    return out

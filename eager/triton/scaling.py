"""One program for each block of a token's columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.scaling import DTYPES

from .tiles import load_f32, program_id, softcap, tile_range, warps_for

_BLOCK = 1024


@Launchable
@triton.jit
def _rescale(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, scale: tl.tensor, cap: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program_id(0), tile_range(program_id(1), BLOCK)
    y = load_f32(x + token * strides[0] + column * strides[1], column < WIDTH) * scale
    if cap is not None:
        y = softcap(y, cap)
    tl.store(out + token * WIDTH + column, y, column < WIDTH)


def rescale(x: Tensor, scale: float, cap: float | None) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.float32)
    if out.numel():
        numbers = float(scale), None if cap is None else float(cap)
        _rescale[len(x), ceil_div(x.shape[1], _BLOCK)](
            out, x, x.stride(), *numbers, x.shape[1], _BLOCK, num_warps=warps_for(_BLOCK)
        )
    return out


@Launchable
@triton.jit
def _update(
    out: tl.tensor, residual: tl.tensor, strides: tl.tuple, x: tl.tensor, x_strides: tl.tuple, scale: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program_id(0), tile_range(program_id(1), BLOCK)
    stream, mask = residual + token * strides[0] + column * strides[1], column < WIDTH
    h = load_f32(stream, mask)
    if x is not None:
        h += load_f32(x + token * x_strides[0] + column * x_strides[1], mask)
    if scale is not None:
        h *= tl.load(scale).to(tl.float32)
    tl.store(stream, h, mask)
    tl.store(out + token * WIDTH + column, h, mask)


def update_residual(residual: Tensor, dtype: str, x: Tensor | None, scale: Tensor | None) -> Tensor:
    out = residual.new_empty(residual.shape, dtype=DTYPES[dtype])
    if out.numel():
        _update[len(out), ceil_div(out.shape[1], _BLOCK)](
            out, residual, residual.stride(), x, (residual if x is None else x).stride(), scale, out.shape[1], _BLOCK,
            num_warps=warps_for(_BLOCK),
        )  # fmt: skip
    return out


@Launchable
@triton.jit(do_not_specialize=["period", "tokens"])
def _position_scales(
    out: tl.tensor, positions: tl.tensor, growth: tl.tensor, period: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    token = tile_range(program_id(0), BLOCK)
    periods = tl.load(positions + token, token < tokens, 0) // period
    tl.store(out + token, 1.0 + growth * tl.log(1.0 + periods.to(tl.float32)), token < tokens)


def position_scales(positions: Tensor, growth: float, period: int) -> Tensor:
    out = positions.new_empty(tokens := len(positions), 1, dtype=torch.float32)
    if tokens:
        _position_scales[(ceil_div(tokens, 128),)](out, positions.contiguous(), float(growth), period, tokens, 128)
    return out

"""One program for each run of a token's columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops.scaling import DTYPES

from .tiles import capped, cdiv, program, run_of, warps_for, widened

_RUN = 1024


@triton.jit
def _rescale(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, scale: tl.tensor, cap: tl.tensor,
    WIDTH: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program(0), run_of(program(1), RUN)
    y = widened(x + token * strides[0] + column * strides[1], column < WIDTH) * scale
    if cap is not None:
        y = capped(y, cap)
    tl.store(out + token * WIDTH + column, y, column < WIDTH)


def rescale(x: Tensor, scale: float, cap: float | None) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.float32)
    if out.numel():
        numbers = float(scale), None if cap is None else float(cap)
        _rescale[len(x), cdiv(x.shape[1], _RUN)](
            out, x, x.stride(), *numbers, x.shape[1], _RUN, num_warps=warps_for(_RUN)
        )
    return out


@triton.jit
def _update(
    out: tl.tensor, residual: tl.tensor, strides: tl.tuple, x: tl.tensor, x_strides: tl.tuple, scale: tl.tensor,
    WIDTH: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program(0), run_of(program(1), RUN)
    stream, inside = residual + token * strides[0] + column * strides[1], column < WIDTH
    h = widened(stream, inside)
    if x is not None:
        h += widened(x + token * x_strides[0] + column * x_strides[1], inside)
    if scale is not None:
        h *= tl.load(scale).to(tl.float32)
    tl.store(stream, h, inside)
    tl.store(out + token * WIDTH + column, h, inside)


def update_residual(residual: Tensor, dtype: str, x: Tensor | None, scale: Tensor | None) -> Tensor:
    out = residual.new_empty(residual.shape, dtype=DTYPES[dtype])
    if out.numel():
        _update[len(out), cdiv(out.shape[1], _RUN)](
            out, residual, residual.stride(), x, (residual if x is None else x).stride(), scale, out.shape[1], _RUN,
            num_warps=warps_for(_RUN),
        )  # fmt: skip
    return out

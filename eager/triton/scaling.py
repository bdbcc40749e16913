"""One program for each run of a token's columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import program, run_of, warps_for, widened

_RUN = 1024


@triton.jit
def _rescale(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, scale: tl.tensor, cap: tl.tensor,
    WIDTH: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program(0), run_of(program(1), RUN)
    y = widened(x + token * strides[0] + column * strides[1], column < WIDTH) * scale
    if cap is not None:  # near zero the quotient would cancel, and tanh's series does not
        y = tl.div_rn(y, cap)
        square = y * y
        series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        y = tl.where(square < 0.0625, y * series, 1.0 - tl.div_rn(2.0, tl.exp(2.0 * y) + 1.0)) * cap
    tl.store(out + token * WIDTH + column, y, column < WIDTH)


def rescale(x: Tensor, scale: float, cap: float | None) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.float32)
    if out.numel():
        numbers = float(scale), None if cap is None else float(cap)
        _rescale[len(x), triton.cdiv(x.shape[1], _RUN)](
            out, x, x.stride(), *numbers, x.shape[1], _RUN, num_warps=warps_for(_RUN)
        )
    return out

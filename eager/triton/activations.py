"""One program for each run of a token's columns."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import program, run_of, warps_for, widened

_RUN = 1024


@triton.jit
def _activate(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple,
    WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program(0), run_of(program(1), RUN)
    inside = column < WIDTH
    row = x + token * strides[0]
    y = widened(row + column * strides[1], inside)
    if KIND == "silu":
        y = tl.div_rn(y, 1.0 + tl.exp(-y))
    elif KIND == "gelu":
        y = 0.5 * y * (1.0 + tl.erf(y * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
        y = tl.div_rn(y, 1.0 + tl.exp(-1.5957691216057308 * y * (1.0 + 0.044715 * y * y)))
    else:
        tl.static_assert(KIND == "relu")
        y = tl.where(y < 0.0, 0.0, y)
    if GATED:
        y *= widened(row + (WIDTH + column) * strides[1], inside)
    tl.store(out + token * WIDTH + column, y, inside)


def activation(x: Tensor, kind: str) -> Tensor:
    return _launch(x, kind, x.shape[1], gated=False)


def gated_activation(x: Tensor, kind: str) -> Tensor:
    return _launch(x, kind, x.shape[1] // 2, gated=True)


def _launch(x: Tensor, kind: str, width: int, gated: bool) -> Tensor:
    out = x.new_empty(len(x), width)
    if out.numel():
        grid = len(x), triton.cdiv(width, _RUN)
        _activate[grid](out, x, x.stride(), width, kind, gated, _RUN, num_warps=warps_for(_RUN))
    return out

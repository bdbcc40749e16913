"""One program for each run of a token's columns."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import cdiv, program, run_of, warps_for, widened

_RUN = 1024


@triton.jit
def activated(y: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        y = tl.div_rn(y, 1.0 + tl.exp(-y))
    elif KIND == "sigmoid":
        y = tl.div_rn(1.0, 1.0 + tl.exp(-y))
    elif KIND == "gelu":
        y = 0.5 * y * (1.0 + tl.erf(y * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
        y = tl.div_rn(y, 1.0 + tl.exp(-1.5957691216057308 * y * (1.0 + 0.044715 * y * y)))
    else:
        tl.static_assert(KIND == "relu")
        y = tl.where(y < 0.0, 0.0, y)
    return y


@triton.jit
def _activate(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple,
    WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program(0), run_of(program(1), RUN)
    inside = column < WIDTH
    row = x + token * strides[0]
    y = activated(widened(row + column * strides[1], inside), KIND)
    if GATED:
        y *= widened(row + (WIDTH + column) * strides[1], inside)
    tl.store(out + token * WIDTH + column, y, inside)


def activation(x: Tensor, kind: str) -> Tensor:
    return _launch(x.new_empty(x.shape), x, kind, gated=False)


def gated_activation(x: Tensor, kind: str) -> Tensor:
    return in_halves(x.new_empty(len(x), x.shape[1] // 2), x, kind)


def in_halves(out: Tensor, x: Tensor, kind: str) -> Tensor:
    """`gated_activation`, into a tensor of any dtype."""
    return _launch(out, x, kind, gated=True)


def _launch(out: Tensor, x: Tensor, kind: str, gated: bool) -> Tensor:
    if out.numel():
        grid = len(x), cdiv(out.shape[1], _RUN)
        _activate[grid](out, x, x.stride(), out.shape[1], kind, gated, _RUN, num_warps=warps_for(_RUN))
    return out


@triton.jit
def _gate(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, gates: tl.tensor, strides: tl.tuple,
    WIDTH: tl.constexpr, DIMS: tl.constexpr, KIND: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program(0), run_of(program(1), RUN)
    head, dim, inside = column // DIMS, column % DIMS, column < WIDTH
    y = activated(widened(gates + token * strides[0] + head * strides[1] + dim * strides[2], inside), KIND)
    y *= widened(x + token * x_strides[0] + head * x_strides[1] + dim * x_strides[2], inside)
    tl.store(out + token * WIDTH + column, y, inside)


def apply_gate(x: Tensor, gates: Tensor, kind: str) -> Tensor:
    out = x.new_empty(len(x), width := x.shape[1] * x.shape[2])
    if out.numel():
        _gate[len(x), cdiv(width, _RUN)](
            out, x, x.stride(), gates, gates.stride(), width, x.shape[2], kind, _RUN, num_warps=warps_for(_RUN)
        )
    return out


@triton.jit
def _clamped(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, alpha: tl.tensor, limit: tl.tensor,
    WIDTH: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program(0), run_of(program(1), RUN)
    inside, pairs = column < WIDTH, x + token * strides[0] + 2 * column * strides[1]
    gate, up = widened(pairs, inside), widened(pairs + strides[1], inside)
    gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    tl.store(out + token * WIDTH + column, gate * activated(gate * alpha, "sigmoid") * (up + 1.0), inside)


def clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    out = x.new_empty(len(x), width := x.shape[1] // 2)
    if out.numel():
        _clamped[len(x), cdiv(width, _RUN)](
            out, x, x.stride(), float(alpha), float(limit), width, _RUN, num_warps=warps_for(_RUN)
        )
    return out

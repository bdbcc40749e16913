"""One program for each block of a token's columns."""

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import ceil_div

from .tiles import load_f32, program_id, tile_range, warps_for

_BLOCK = 1024


@triton.jit
def activate(y: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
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


@Launchable
@triton.jit
def _activate(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple,
    WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program_id(0), tile_range(program_id(1), BLOCK)
    mask = column < WIDTH
    row = x + token * strides[0]
    y = activate(load_f32(row + column * strides[1], mask), KIND)
    if GATED:
        y *= load_f32(row + (WIDTH + column) * strides[1], mask)
    tl.store(out + token * WIDTH + column, y, mask)


def activation(x: Tensor, kind: str) -> Tensor:
    return _launch(x.new_empty(x.shape), x, kind, gated=False)


def gated_activation(x: Tensor, kind: str) -> Tensor:
    return gated_activation_into(x.new_empty(len(x), x.shape[1] // 2), x, kind)


def gated_activation_into(out: Tensor, x: Tensor, kind: str) -> Tensor:
    """`gated_activation`, into a tensor of any dtype."""
    return _launch(out, x, kind, gated=True)


def _launch(out: Tensor, x: Tensor, kind: str, gated: bool) -> Tensor:
    if out.numel():
        grid = len(x), ceil_div(out.shape[1], _BLOCK)
        _activate[grid](out, x, x.stride(), out.shape[1], kind, gated, _BLOCK, num_warps=warps_for(_BLOCK))
    return out


@Launchable
@triton.jit
def _gate(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, gates: tl.tensor, strides: tl.tuple,
    WIDTH: tl.constexpr, DIMS: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program_id(0), tile_range(program_id(1), BLOCK)
    head, dim, mask = column // DIMS, column % DIMS, column < WIDTH
    y = activate(load_f32(gates + token * strides[0] + head * strides[1] + dim * strides[2], mask), KIND)
    y *= load_f32(x + token * x_strides[0] + head * x_strides[1] + dim * x_strides[2], mask)
    tl.store(out + token * WIDTH + column, y, mask)


def apply_gate(x: Tensor, gates: Tensor, kind: str) -> Tensor:
    width = x.shape[1] * x.shape[2]
    out = x.new_empty(len(x), width)
    if out.numel():
        _gate[len(x), ceil_div(width, _BLOCK)](
            out, x, x.stride(), gates, gates.stride(), width, x.shape[2], kind, _BLOCK, num_warps=warps_for(_BLOCK)
        )
    return out


@Launchable
@triton.jit
def _clamped(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, alpha: tl.tensor, limit: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program_id(0), tile_range(program_id(1), BLOCK)
    mask, pairs = column < WIDTH, x + token * strides[0] + 2 * column * strides[1]
    gate, up = load_f32(pairs, mask), load_f32(pairs + strides[1], mask)
    gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    tl.store(out + token * WIDTH + column, gate * activate(gate * alpha, "sigmoid") * (up + 1.0), mask)


def clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    if out.numel():
        _clamped[len(x), ceil_div(width, _BLOCK)](
            out, x, x.stride(), float(alpha), float(limit), width, _BLOCK, num_warps=warps_for(_BLOCK)
        )
    return out

"""One program a token, which reads its row once and holds it in registers."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import next_power_of_2, program, run_of, warps_for, widened


@triton.jit
def _norm(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, residual: tl.tensor, residual_strides: tl.tuple,
    weight: tl.tensor, bias: tl.tensor, eps: tl.tensor, scale: tl.tensor, offset: tl.tensor,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program(0), run_of(0, WIDTH)
    inside = column < HIDDEN
    h = widened(x + token * x_strides[0] + column * x_strides[1], inside) * scale
    if residual is not None:
        stream = residual + token * residual_strides[0] + column * residual_strides[1]
        h += widened(stream, inside)
        tl.debug_barrier()  # a short row is held by several threads, which must all read it before one writes
        tl.store(stream, h, inside)
    if bias is not None:
        h = tl.where(inside, h - tl.sum(h) / HIDDEN, 0.0)
    y = h * tl.div_rn(1.0, tl.sqrt_rn(tl.sum(h * h) / HIDDEN + eps)) * (widened(weight + column, inside) + offset)
    if bias is not None:
        y += widened(bias + column, inside)
    tl.store(out + token * HIDDEN + column, y, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, scale: float, offset: float) -> Tensor:
    return _launch(x, weight, None, residual, eps, scale, offset)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    return _launch(x, weight, bias, residual, eps, 1, 0)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *numbers: float) -> Tensor:
    out, (tokens, hidden) = weight.new_empty(x.shape), x.shape
    if out.numel():
        width = next_power_of_2(hidden)
        _norm[(tokens,)](
            out, x, x.stride(), residual, (x if residual is None else residual).stride(),
            weight.contiguous(), None if bias is None else bias.contiguous(), *map(float, numbers), hidden, width,
            num_warps=warps_for(width),
        )  # fmt: skip
    return out


@triton.jit
def _unit_heads(
    x: tl.tensor, stride: tl.tensor, eps: tl.tensor, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr
) -> None:  # fmt: skip
    dim = run_of(0, DIMS)
    head = x + program(0) * stride + program(1) * HEAD_DIM + dim
    h = widened(head, dim < HEAD_DIM)
    inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.sum(h * h) / HEAD_DIM + eps))
    tl.debug_barrier()
    tl.store(head, h * inverse, dim < HEAD_DIM)


def unit_heads(x: Tensor, heads: int, head_dim: int, eps: float) -> Tensor:
    out, dims = x.new_empty(x.shape).copy_(x), next_power_of_2(head_dim)
    if len(x):
        last = out[:, -heads * head_dim :]
        _unit_heads[len(x), heads](last, x.shape[1], float(eps), head_dim, dims, num_warps=warps_for(dims))
    return out

"""One program a token, which reads its row once and holds it in registers."""

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import next_power_of_2

from .tiles import contiguous, load_f32, program_id, tile_range, warps_for


@Launchable
@triton.jit
def _norm(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, residual: tl.tensor, residual_strides: tl.tuple,
    weight: tl.tensor, bias: tl.tensor, eps: tl.tensor, scale: tl.tensor, offset: tl.tensor,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program_id(0), tile_range(0, WIDTH)
    mask = column < HIDDEN
    h = load_f32(x + token * x_strides[0] + column * x_strides[1], mask) * scale
    if residual is not None:
        stream = residual + token * residual_strides[0] + column * residual_strides[1]
        h += load_f32(stream, mask)
        tl.debug_barrier()  # a short row is held by several threads, which must all read it before one writes
        tl.store(stream, h, mask)
    if bias is not None:
        h = tl.where(mask, h - tl.sum(h) / HIDDEN, 0.0)
    y = h * tl.div_rn(1.0, tl.sqrt_rn(tl.sum(h * h) / HIDDEN + eps)) * (load_f32(weight + column, mask) + offset)
    if bias is not None:
        y += load_f32(bias + column, mask)
    tl.store(out + token * HIDDEN + column, y, mask)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, scale: float, offset: float) -> Tensor:
    return _launch(x, weight, None, residual, eps, scale, offset)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    return _launch(x, weight, bias, residual, eps, scale=1, offset=0)


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, eps: float, scale: float, offset: float
) -> Tensor:
    tokens, hidden = x.shape
    out = weight.new_empty(x.shape)
    if out.numel():
        width = next_power_of_2(hidden)
        _norm[(tokens,)](
            out, x, x.stride(), residual, (x if residual is None else residual).stride(),
            weight.contiguous(), contiguous(bias), float(eps), float(scale), float(offset), hidden, width,
            num_warps=warps_for(width),
        )  # fmt: skip
    return out


@Launchable
@triton.jit
def _unit_heads(
    x: tl.tensor, stride: tl.tensor, eps: tl.tensor, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr
) -> None:  # fmt: skip
    dim = tile_range(0, DIMS)
    head = x + program_id(0) * stride + program_id(1) * HEAD_DIM + dim
    h = load_f32(head, dim < HEAD_DIM)
    inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.sum(h * h) / HEAD_DIM + eps))
    tl.debug_barrier()
    tl.store(head, h * inverse, dim < HEAD_DIM)


def unit_heads(x: Tensor, heads: int, head_dim: int, eps: float) -> Tensor:
    out, dims = x.new_empty(x.shape).copy_(x), next_power_of_2(head_dim)
    if len(x):
        last = out[:, -heads * head_dim :]
        _unit_heads[len(x), heads](last, x.shape[1], float(eps), head_dim, dims, num_warps=warps_for(dims))
    return out

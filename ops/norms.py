"""Normalisation, fused with the residual add that comes before it."""

from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.registry import op

_SHAPES = {"x": "float[tokens, hidden]", "weight": "T[hidden]", "residual": "float32[tokens, hidden]"}


def unit_rms(h: Tensor, eps: float) -> Tensor:
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)


@op(shapes=_SHAPES, mutates=["residual"], sums_over="hidden", invariant_over="tokens")
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0, offset: float = 0.0
) -> Tensor:
    """Scale each row of x * scale to unit root mean square, then by weight + offset.

    With a residual, x * scale is first added into it in place, and the sum is what is normalised. Works in float32;
    rounds once, to weight's dtype.
    """
    h = x.float() * scale if residual is None else residual.add_(x.float() * scale)
    return (unit_rms(h, eps) * (weight.float() + offset)).to(weight.dtype)


@op(shapes=_SHAPES | {"bias": "T[hidden]"}, mutates=["residual"], sums_over="hidden", invariant_over="tokens")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    """As a plain `rms_norm`, but each row is centred first and bias is added last."""
    h = x.float() if residual is None else residual.add_(x)
    return (unit_rms(h - h.mean(-1, keepdim=True), eps) * weight + bias).to(weight.dtype)


@op(shapes={"x": "float[tokens, width]"}, invariant_over="tokens")
def unit_heads(x: Tensor, heads: int, head_dim: int, eps: float) -> Tensor:
    """A copy of x in which each of the last `heads` heads has unit root mean square, as Gemma 4's values do."""
    start = x.shape[1] - heads * head_dim
    last = unit_rms(x[:, start:].float().unflatten(1, (heads, head_dim)), eps)
    return torch.cat([x[:, :start], last.flatten(1).to(x.dtype)], dim=1)


unit_heads.terms = lambda arguments: arguments["head_dim"]


@unit_heads.check
def _check_heads(x: Tensor, heads: int, head_dim: int, eps: float) -> None:
    if not all(type(size) is int and size > 0 for size in (heads, head_dim)) or heads * head_dim > x.shape[1]:
        raise ValueError(f"x is {x.shape[1]} wide, and does not end in {heads!r} heads of size {head_dim!r}")


@unit_heads.inputs
def _head_inputs(draw: Draw) -> dict[str, Any]:
    heads, head_dim = draw.size(1, 3), draw.choice([2, 6, 40, 256])
    x = draw.floats(draw.size(0, 9), draw.size(0, 4) * head_dim + heads * head_dim)
    return {"x": x, "heads": heads, "head_dim": head_dim, "eps": draw.choice([1e-6, 0.5])}


def _norm_inputs(draw: Draw) -> dict[str, Any]:
    # Centring a very short row cancels nearly all of its digits, which no rounding bound covers.
    tokens, hidden = draw.size(0, 9), draw.size(5, draw.choice([40, 700]))
    residual = draw.floats(tokens, hidden, dtype=torch.float32)
    return {
        "x": draw.floats(tokens, hidden, dtype=draw.choice([draw.dtype, torch.float32])),
        "weight": draw.floats(hidden),
        "eps": draw.choice([1e-5, 1e-6, 0.5]),
        "residual": draw.choice([None, residual]),
    }


@rms_norm.inputs
def _rms_inputs(draw: Draw) -> dict[str, Any]:
    return _norm_inputs(draw) | {"scale": draw.choice([1.0, 0.22]), "offset": draw.choice([0.0, 1.0])}


@layer_norm.inputs
def _layer_inputs(draw: Draw) -> dict[str, Any]:
    arguments = _norm_inputs(draw)
    return arguments | {"bias": draw.floats(len(arguments["weight"]))}

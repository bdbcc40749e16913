"""Normalisation, fused with the residual add that comes before it."""

from typing import Any

import torch
from torch import Tensor

from .draw import Draw
from .registry import op

_SHAPES = {"x": "float[tokens, hidden]", "weight": "T[hidden]", "residual": "float32[tokens, hidden]"}


def unit_rms(h: Tensor, eps: float) -> Tensor:
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)


@op(shapes=_SHAPES, mutates=["residual"], sums_over="hidden", invariant_over="tokens")
def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    """Scale each row to unit root mean square, then by weight. Works in float32; rounds once, to weight's dtype.

    With a residual, x is first added into it in place, and the sum is what is normalised.
    """
    h = x.float() if residual is None else residual.add_(x)
    return (unit_rms(h, eps) * weight).to(weight.dtype)


@op(shapes=_SHAPES | {"bias": "T[hidden]"}, mutates=["residual"], sums_over="hidden", invariant_over="tokens")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    """As `rms_norm`, but each row is centred first and bias is added last."""
    h = x.float() if residual is None else residual.add_(x)
    return (unit_rms(h - h.mean(-1, keepdim=True), eps) * weight + bias).to(weight.dtype)


@rms_norm.inputs
def _rms_inputs(draw: Draw) -> dict[str, Any]:
    # Centring a very short row cancels nearly all of its digits, which no rounding bound covers.
    tokens, hidden = draw.size(0, 9), draw.size(5, draw.choice([40, 700]))
    residual = draw.floats(tokens, hidden, dtype=torch.float32)
    return {
        "x": draw.floats(tokens, hidden, dtype=draw.choice([draw.dtype, torch.float32])),
        "weight": draw.floats(hidden),
        "eps": draw.choice([1e-5, 1e-6, 0.5]),
        "residual": draw.choice([None, residual]),
    }


@layer_norm.inputs
def _layer_inputs(draw: Draw) -> dict[str, Any]:
    arguments = _rms_inputs(draw)
    return arguments | {"bias": draw.floats(len(arguments["weight"]))}

"""Scaling: of embeddings, of the residual stream, of queries and of logits."""

from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import FLOATS

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@op(shapes={"x": "float[tokens, width]"}, invariant_over="tokens")
def rescale(x: Tensor, scale: float = 1.0, cap: float | None = None) -> Tensor:
    """x * scale, as new float32 values. With a cap, each value y is then softened to cap * tanh(y / cap)."""
    y = x.float() * scale
    return y if cap is None else torch.tanh(y / cap) * cap


@rescale.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    return {
        "x": draw.floats(draw.size(0, 9), draw.size(1, draw.choice([40, 1100])), scale=draw.choice([1.0, 40.0])),
        "scale": draw.choice([1.0, 12.0, 1 / 6]),
        "cap": draw.choice([None, 30.0, 0.5]),
    }


@op(
    shapes={"residual": "float32[tokens, hidden]", "x": "float[tokens, hidden]", "scale": "float[1]"},
    mutates=["residual"],
    invariant_over="tokens",
)
def update_residual(residual: Tensor, dtype: str, x: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
    """Add x to residual and then multiply it by scale, in place. Returns a copy in the dtype of that name."""
    if x is not None:
        residual.add_(x)
    if scale is not None:
        residual.mul_(scale)
    return residual.to(DTYPES[dtype], copy=True)


@update_residual.check
def _check_dtype(residual: Tensor, dtype: str, *_: Any) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, but is {dtype!r}")


@update_residual.inputs
def _residual_inputs(draw: Draw) -> dict[str, Any]:
    shape = draw.size(0, 9), draw.size(1, draw.choice([40, 1100]))
    return {
        "residual": draw.floats(*shape, dtype=torch.float32),
        "dtype": draw.choice(list(DTYPES)),
        "x": draw.floats(*shape) if draw.flag() else None,
        "scale": draw.floats(1) if draw.flag() else None,
    }


@op(shapes={"positions": "int64[tokens]"}, invariant_over="tokens")
def position_scales(positions: Tensor, growth: float, period: int) -> Tensor:
    """1 + growth * log(1 + position // period), as float32 [tokens, 1]. It keeps attention sharp in a long text."""
    return (1 + growth * torch.log(1 + (positions // period).float()))[:, None]


@position_scales.check
def _check_period(positions: Tensor, growth: float, period: int) -> None:
    if period < 1:
        raise ValueError(f"period must be at least 1, but is {period}")


@position_scales.inputs
def _position_inputs(draw: Draw) -> dict[str, Any]:
    positions = draw.integers(draw.size(0, 300), low=0, end=draw.choice([10, 200_000]))
    return {"positions": positions, "growth": draw.choice([0.1, 1.0]), "period": draw.choice([1, 7, 16_384])}

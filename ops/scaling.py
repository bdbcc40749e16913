"""Scaling by a constant: of embeddings and of logits."""

from typing import Any

import torch
from torch import Tensor

from .draw import Draw
from .registry import op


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

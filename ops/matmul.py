"""Linear layers, on weights where they lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import TensorType, bind_dims


class Dense(NamedTuple):
    """An unquantised weight: a matrix [outputs, inputs] and a bias. Pass `w.T` for one stored the other way."""

    matrix: Tensor
    bias: Tensor | None = None


@op(shapes={"x": "float[tokens, inputs]"}, sums_over="inputs", invariant_over="tokens")
def linear(x: Tensor, weights: Sequence[Dense], float32: bool = False) -> Tensor:
    """x @ matrix.T + bias for each weight, side by side: fused QKV or gate-up without a fused copy.

    Sums in float32, and rounds once to x's dtype unless `float32` is set.
    """
    outputs = [
        functional.linear(x.float(), matrix.float(), None if bias is None else bias.float()) for matrix, bias in weights
    ]
    return torch.cat(outputs, dim=1).to(torch.float32 if float32 else x.dtype)


@linear.check
def _check(x: Tensor, weights: Sequence[Dense], float32: bool) -> None:
    check_dense(x, weights, "T[tokens, inputs]", "T[outputs, inputs]", "T[outputs]")


def check_dense(x: Tensor, weights: Sequence[Dense], *shapes: str) -> None:
    """The shapes are those of x, a matrix and a bias."""
    every = dict(zip(("x", "matrix", "bias"), map(TensorType.parse, shapes), strict=True))
    if not isinstance(weights, list | tuple) or not weights or not all(isinstance(w, Dense) for w in weights):
        raise TypeError("weights must be a list of one or more gs.ops.Dense(matrix, bias)")
    for matrix, bias in weights:
        types = {name: declared for name, declared in every.items() if name != "bias" or bias is not None}
        bind_dims(types, {"x": x, "matrix": matrix, "bias": bias})


@linear.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    inputs = draw.size(1, draw.choice([40, 200, 1200]))
    weights = []
    for _ in range(draw.size(1, 3)):
        outputs = draw.size(1, draw.choice([20, 150]))
        matrix = draw.floats(outputs, inputs, scale=inputs**-0.5)
        weights.append(Dense(matrix, draw.floats(outputs) if draw.flag() else None))
    tokens = draw.size(0, draw.choice([8, 40, 300]))
    return {"x": draw.floats(tokens, inputs), "weights": weights, "float32": draw.flag()}

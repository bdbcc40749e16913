"""Linear layers, on weights that are read in place."""

from collections.abc import Mapping, Sequence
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


@op(shapes={"x": "float[tokens, inputs]"}, sums_over="inputs", invariant_over="tokens")
def bulk_linear(x: Tensor, weights: Sequence[Dense], float32: bool = False) -> Tensor:
    """`linear`, for callers that never decode. Its kernel may sum in another order, which is faster on many tokens."""
    return linear.definition(x, weights, float32)


@linear.check
@bulk_linear.check
def _check(x: Tensor, weights: Sequence[Dense], float32: bool) -> None:
    check_dense(x, weights, {"x": "T[tokens, inputs]", "matrix": "T[outputs, inputs]", "bias": "T[outputs]"})


def check_dense(x: Tensor, weights: Sequence[Dense], shapes: Mapping[str, str]) -> None:
    """`shapes` declares "x", and each weight's "matrix" and "bias"."""
    if not isinstance(weights, list | tuple) or not weights or not all(isinstance(w, Dense) for w in weights):
        raise TypeError("weights must be a list of one or more gs.ops.Dense(matrix, bias)")
    with_bias = {name: TensorType.parse(shape) for name, shape in shapes.items()}
    without_bias = {name: with_bias[name] for name in ("x", "matrix")}
    for matrix, bias in weights:
        bind_dims(without_bias if bias is None else with_bias, {"x": x, "matrix": matrix, "bias": bias})


@linear.inputs
@bulk_linear.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    inputs = draw.size(1, draw.choice([40, 200, 1200]))
    weights = []
    for _ in range(draw.size(1, 3)):
        outputs = draw.size(1, draw.choice([20, 150]))
        matrix = draw.floats(outputs, inputs, scale=inputs**-0.5)
        weights.append(Dense(matrix, draw.floats(outputs) if draw.flag() else None))
    tokens = draw.size(0, draw.choice([8, 40, 300]))
    return {"x": draw.floats(tokens, inputs), "weights": weights, "float32": draw.flag()}

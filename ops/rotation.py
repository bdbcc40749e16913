"""A change of basis for a matmul's inputs, in which its weights lose less by being quantised."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .quantised import GROUP, Quantised
from .runtime.draw import Draw
from .runtime.registry import op


class Rotated(NamedTuple):
    """Weights side by side, whose inputs are first given to `rotate_groups` with these factors."""

    factors: Tensor
    weights: tuple[Quantised, ...]


@op(shapes={"x": "float[tokens, inputs]", "factors": "float32[inputs]"}, exact=True, invariant_over="tokens")
def rotate_groups(x: Tensor, factors: Tensor) -> Tensor:
    """Multiply x by the factors, and each 32 of its columns by a Hadamard matrix of ones and minus ones.

    If a matrix's rows get `1 / (32 * factors)`, the product stays the same, and outliers are spread over their group.
    """
    y = x.float() * factors
    for half in (1, 2, 4, 8, 16):
        first, second = y.reshape(len(x), x.shape[1] // (2 * half), 2, half).unbind(2)
        y = torch.stack([first + second, first - second], dim=2)
    return y.reshape(x.shape).to(x.dtype)


@rotate_groups.check
def _check(x: Tensor, factors: Tensor) -> None:
    if x.shape[1] % GROUP:
        raise ValueError(f"x must have a multiple of {GROUP} columns, but has {x.shape[1]}")


@rotate_groups.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    inputs = GROUP * draw.size(1, 9)
    return {"x": draw.floats(draw.size(0, 5), inputs), "factors": draw.floats(inputs, dtype=torch.float32)}

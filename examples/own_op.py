"""An op of your own: a definition in PyTorch, a kernel in NumPy, and a test that compares the two.

Usage: python own_op.py; it needs the `testing` extra.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import graphswitch as gs


@gs.op(shapes={"x": "float[rows, width]"}, invariant_over="rows")
def squared_relu(x: Tensor) -> Tensor:
    """max(x, 0) squared, the activation in Nemotron's MLP. Works in float32; rounds once."""
    return x.float().relu().square().to(x.dtype)


@squared_relu.kernel("cpu", name="numpy")
def in_numpy(x: Tensor) -> Tensor:
    values = x.detach().float().numpy()  # NumPy has no bfloat16
    return torch.from_numpy(np.square(np.maximum(values, 0), order="C")).to(x.dtype)


@squared_relu.inputs
def inputs(draw: gs.testing.Draw) -> dict[str, Any]:
    return {"x": draw.floats(draw.size(0, 8), draw.size(1, 100))}


def main() -> None:
    gs.testing.check_op(squared_relu, examples=25, compiled=False)
    for mode in ("eager", "reference"):
        with gs.mode(mode, strict=True) as scope:
            y = squared_relu(torch.tensor([[-1.0, 0.5, 3.0]]))
        print(mode, y.tolist(), scope.report.kernels)


if __name__ == "__main__":
    main()

"""Two ops in one, for a device on which each launch costs more than its work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .activations import gated_activation
from .matmul import Dense, linear
from .runtime.draw import Draw
from .runtime.registry import op


@op(shapes={"x": "float[tokens, inputs]"}, sums_over="inputs", invariant_over="tokens")
def gated_linear(x: Tensor, weights: Sequence[Dense], kind: str) -> Tensor:
    """`gated_activation` of `linear`, whose two weights are gate and up. Rounds once."""
    return gated_activation.definition(linear.definition(x, weights, float32=True), kind).to(x.dtype)


gated_linear.fuses = linear, gated_activation


def can_fuse(x: Tensor) -> bool:
    """Whether the device has the fused kernel, and using it would skip no user's kernel for either part."""
    has_kernel = gated_linear.kernels[0].device == x.device.type
    return has_kernel and all(op.kernels[0].native for op in gated_linear.fuses)


def _term_size(given: dict[str, Any]) -> float:
    """Each factor's error is scaled by the other, and by at most 1.13, the steepest slope of an activation."""
    factors = linear.definition(given["x"], given["weights"], float32=True).nan_to_num(0, 0, 0)
    return 2.13 * max(float(factors.abs().max()), 1.0) ** 2 if factors.numel() else 1.0


gated_linear.term_size = _term_size


@gated_linear.check
def _check(x: Tensor, weights: Sequence[Dense], kind: str) -> None:
    linear.validate((x, weights, False))
    gated_activation.validate((torch.empty(0, 2, device="meta"), kind))
    if len(weights) != 2 or weights[0].matrix.shape != weights[1].matrix.shape:
        raise ValueError("weights must be gate and up, of one shape")


@gated_linear.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    inputs, outputs = draw.size(1, draw.choice([40, 200, 1200])), draw.size(1, draw.choice([20, 150]))
    biases = [draw.floats(outputs) if draw.flag() else None for _ in range(2)]
    return {
        "x": draw.floats(draw.size(0, draw.choice([8, 40, 100])), inputs),
        "weights": [Dense(draw.floats(outputs, inputs, scale=inputs**-0.5), bias) for bias in biases],
        "kind": draw.choice(["silu", "gelu", "gelu_tanh", "relu"]),
    }

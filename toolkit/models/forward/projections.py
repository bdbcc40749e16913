"""The linear layers and the norms that every part of a layer is made of."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.parts import Linear, NoNorm, Norm, Weights
from graphswitch.models.step import Step
from graphswitch.ops.lossless import packed_linear
from graphswitch.ops.rotation import Rotated, rotate_groups


def is_dense(weights: Weights) -> bool:
    for weight in weights:  # noqa: SIM110 - every matmul asks, and a generator is slower
        if type(weight) is not ops.Dense:
            return False
    return True


def project(
    x: Tensor, linear: Linear, step: Step | None, float32: bool = False, dense: Callable[..., Tensor] = ops.linear
) -> Tensor:
    """Without the step that x holds the tokens of, there must be no routed adapters."""
    weights, adapters = linear
    if is_dense(weights):
        y = dense(x, weights, float32)
    elif type(weights[0]) is ops.Packed:
        y = packed_linear(x, weights, float32)
    elif type(weights[0]) is Rotated:
        y = ops.quantised_linear(rotate_groups(x, weights[0].factors), weights[0].weights, float32)
    else:
        y = ops.quantised_linear(x, weights, float32)
    if adapters:
        _add_adapters(y, x, adapters, step)
    return y


def _add_adapters(y: Tensor, x: Tensor, adapters: tuple[Any, ...], step: Step | None) -> None:
    if for_all := [each for each in adapters if type(each) is ops.LowRank]:
        ops.add_low_rank(y, x, for_all)
    if routed := adapters[len(for_all) :]:
        assert step is not None and step.adapters is not None
        ops.add_routed_low_rank(y, x, routed, step.adapters, step.query_starts)


def normalise(x: Tensor, norm: Norm | NoNorm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    if isinstance(norm, NoNorm):
        return ops.update_residual(x, norm.dtype) if residual is None else ops.update_residual(residual, norm.dtype, x)
    weight, eps, bias, offset = norm
    if bias is None:
        return ops.rms_norm(x, weight, eps, residual, scale, offset)
    return ops.layer_norm(x, weight, bias, eps, residual)

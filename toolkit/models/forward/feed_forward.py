"""The second half of a layer: an MLP, experts, or both."""

from typing import Any

from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.parts import Mixture, Mlp, MlpAndMixture, Mxfp4, Weights
from graphswitch.models.step import Step
from graphswitch.ops.fused import can_fuse, gated_linear

from .projections import is_dense, normalise, project


def feed_forward(x: Tensor, residual: Tensor, part: Mlp | Mixture | MlpAndMixture, step: Step, float32: bool) -> Tensor:
    if isinstance(part, Mlp):
        return _mlp(x, part, step, float32)
    if isinstance(part, Mixture):
        return _experts(x, _router_logits(x, part), part, step)
    logits = _router_logits(normalise(residual, part.router_norm), part.mixture)
    logits = ops.rescale(logits, part.router_scale)
    routed = _experts(normalise(residual, part.mixture_norm), logits, part.mixture, step)
    routed = ops.rescale(normalise(routed, part.after_mixture))  # which makes it float32
    return ops.update_residual(routed, "float32", normalise(_mlp(x, part.mlp, step), part.after_mlp))


def _mlp(x: Tensor, mlp: Mlp, step: Step, float32: bool = False) -> Tensor:
    weights, adapters = mlp.up
    if not mlp.gated:
        x = ops.activation(project(x, mlp.up, step), mlp.activation)
    elif can_fuse(gated_linear, x) and not adapters and is_dense(weights):
        x = gated_linear(x, weights if len(weights) == 2 else _halves(weights[0]), mlp.activation)
    else:
        x = ops.gated_activation(project(x, mlp.up, step), mlp.activation)
    return project(x, mlp.down, step, float32)


def _halves(weight: ops.Dense) -> tuple[ops.Dense, ...]:
    biases = (None, None) if weight.bias is None else weight.bias.chunk(2)
    return tuple(map(ops.Dense, weight.matrix.chunk(2), biases))


def _router_logits(x: Tensor, mixture: Mixture) -> Tensor:
    gate = mixture.router.weight
    if x.dtype != gate.matrix.dtype:  # the router is in float32
        x = ops.rescale(x)
    return ops.linear(x, (gate,), True)


def _experts(x: Tensor, logits: Tensor, mixture: Mixture, step: Step) -> Tensor:
    experts, weights = ops.route_experts(logits, *mixture.router[1:])
    if mixture.reweighing is not None:
        weights = ops.reweigh_experts(weights, experts, *mixture.reweighing)
    y = _routed(x[:, None], mixture.up, experts, mixture.parts).flatten(0, 1)  # [tokens * top_k, 2 * inner]
    y = ops.gated_activation(y, mixture.activation) if mixture.clamp is None else ops.clamped_swiglu(y, *mixture.clamp)
    y = _routed(y.unflatten(0, (x.shape[0], mixture.router.top_k)), mixture.down, experts)
    shared = None if mixture.shared is None else _mlp(x, mixture.shared, step)
    if shared is not None and mixture.shared_gate is not None:
        gates = project(x, mixture.shared_gate, step)[:, None].expand(-1, -1, x.shape[1])
        shared = ops.apply_gate(shared[:, None], gates, "sigmoid")
    return ops.combine_experts(y, weights, shared)


def _routed(x: Tensor, stacks: Weights, experts: Tensor, parts: int = 1) -> Tensor:
    if isinstance(stacks[0], Mxfp4):
        return ops.mxfp4_routed_linear(x, *stacks[0], experts)
    routed: Any = ops.routed_linear if isinstance(stacks[0], ops.Dense) else ops.quantised_routed_linear
    y: Tensor = routed(x, stacks, experts, parts)
    return y

"""The second half of a layer: an MLP, experts, or both."""

from typing import Any

from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.parts import Mixture, Mlp, MlpAndMixture, Mxfp4, Weights
from graphswitch.ops.fused import can_fuse, gated_linear

from .projections import is_dense, normalise, project


def feed_forward(x: Tensor, residual: Tensor, m: Mlp | Mixture | MlpAndMixture, float32: bool) -> Tensor:
    if isinstance(m, Mlp):
        return _mlp(x, m, float32)
    if isinstance(m, Mixture):
        return _experts(x, _router_logits(x, m), m)
    logits = ops.rescale(_router_logits(normalise(residual, m.router_norm), m.mixture), m.router_scale)
    routed = normalise(_experts(normalise(residual, m.mixture_norm), logits, m.mixture), m.after_mixture)
    return ops.update_residual(ops.rescale(routed), "float32", normalise(_mlp(x, m.mlp), m.after_mlp))


def _mlp(x: Tensor, mlp: Mlp, float32: bool = False) -> Tensor:
    weights, adapters = mlp.up
    if mlp.gated and can_fuse(x) and not adapters and is_dense(weights):
        x = gated_linear(x, weights if len(weights) == 2 else _halves(weights[0]), mlp.activation)
    else:
        x = (ops.gated_activation if mlp.gated else ops.activation)(project(x, mlp.up), mlp.activation)
    return project(x, mlp.down, float32)


def _halves(weight: ops.Dense) -> tuple[ops.Dense, ...]:
    biases = (None, None) if weight.bias is None else weight.bias.chunk(2)
    return tuple(map(ops.Dense, weight.matrix.chunk(2), biases))


def _router_logits(x: Tensor, m: Mixture) -> Tensor:
    gate = m.router.weight
    return ops.linear(x if x.dtype == gate.matrix.dtype else ops.rescale(x), (gate,), True)


def _experts(x: Tensor, logits: Tensor, m: Mixture) -> Tensor:
    experts, weights = ops.route_experts(logits, *m.router[1:])
    if m.reweighing is not None:
        weights = ops.reweigh_experts(weights, experts, *m.reweighing)
    y = _routed(x[:, None], m.up, experts, m.parts).flatten(0, 1)
    y = ops.gated_activation(y, m.activation) if m.clamp is None else ops.clamped_swiglu(y, *m.clamp)
    y = _routed(y.unflatten(0, (x.shape[0], m.router.top_k)), m.down, experts)
    shared = None if m.shared is None else _mlp(x, m.shared)
    if shared is not None and m.shared_gate is not None:
        gates = project(x, m.shared_gate)[:, None].expand(-1, -1, x.shape[1])
        shared = ops.apply_gate(shared[:, None], gates, "sigmoid")
    return ops.combine_experts(y, weights, shared)


def _routed(x: Tensor, stacks: Weights, experts: Tensor, parts: int = 1) -> Tensor:
    if isinstance(stacks[0], Mxfp4):
        return ops.mxfp4_routed_linear(x, *stacks[0], experts)
    routed: Any = ops.routed_linear if isinstance(stacks[0], ops.Dense) else ops.quantised_routed_linear
    y: Tensor = routed(x, stacks, experts, parts)
    return y

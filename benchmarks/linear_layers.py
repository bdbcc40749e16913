"""A model's linear layers alone, whose time no decode step can beat."""

from statistics import mean

import torch
from timing import time_interleaved

import graphswitch as gs
from graphswitch.eager.cpu import with_team

_WARM_UP = 3  # steps, in which the capture falls


def seconds_per_step(model: torch.nn.Module, steps: int) -> float:
    """Replays a capture of our `linear` on each weight in turn, for one token."""
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    weights = [gs.ops.Dense(layer.weight, layer.bias) for layer in layers]
    inputs = {layer.in_features: torch.ones(1, layer.in_features, dtype=layer.weight.dtype) for layer in layers}

    @gs.capture
    def step() -> None:
        for weight in weights:
            gs.ops.linear(inputs[weight.matrix.shape[1]], (weight,))

    with gs.mode("replay", strict=True), torch.no_grad():
        times = with_team(lambda: time_interleaved({"step": step}, steps - _WARM_UP, _WARM_UP))
    return mean(times["step"])

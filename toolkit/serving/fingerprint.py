"""Notices that a borrowed model's weights have changed."""

import torch
from torch import Tensor

from graphswitch import ops
from graphswitch.models.parts import Decoder
from graphswitch.ops.registry import tensors_in
from graphswitch.ops.scope import Scope


def fingerprint(decoder: Decoder) -> Tensor:
    """Every weight times one fixed vector, which takes as long as a decode step.

    Weights can change with no trace (`weight.data += x`), and a prefix computed from the old ones would be wrong.
    """
    matrices = [weight.detach().reshape(-1, weight.shape[-1]) for weight in map(_as_stored, tensors_in(decoder))]
    generator = torch.Generator().manual_seed(0)
    probe = torch.rand(1, max(m.shape[1] for m in matrices), generator=generator, device="cpu") + 0.5
    probe = probe.to(decoder.device)
    with torch.no_grad(), Scope("eager", False, None).inner("eager"):
        return torch.cat([ops.linear(probe[:, : m.shape[1]].to(m.dtype), [ops.Dense(m)], True) for m in matrices], 1)


def _as_stored(weight: Tensor) -> Tensor:
    return weight.mT if weight.ndim > 1 and weight.stride(-1) != 1 else weight

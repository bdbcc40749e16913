import torch
from torch import Tensor

from .launch import SLICE, launch, slices_of, threads_for


def apply_penalties(logits: Tensor, *settings: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    threads = threads_for(4 * min(logits.shape[1], SLICE))
    launch("penalties", "apply_penalties", slices_of(logits), threads, out, logits, *settings)
    return out

from typing import Any

import torch
from torch import Tensor

from .launch import SLICE, launch, slices_of, threads_for


def apply_penalties(logits: Tensor, history: Tensor, *rest: Any) -> Tensor:
    *settings, allowed_ids = rest
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    threads = threads_for(4 * min(logits.shape[1], SLICE))
    allowed_ids = history[:, :0] if allowed_ids is None else allowed_ids
    launch("penalties", "apply_penalties", slices_of(logits), threads, out, logits, history, *settings, allowed_ids)
    return out

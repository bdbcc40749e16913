"""How far a quantised model's predictions are from the float32 model's."""

from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def float32_log_probs(model: Any, ids: list[int]) -> Tensor:
    """[tokens, vocab]. The model is converted in place."""
    log_probs: Tensor = model.float()(torch.tensor([ids])).logits[0].log_softmax(1)
    return log_probs


def kl_divergence(expected_log_probs: Tensor, logits: Any) -> float:
    """The mean over the tokens. `logits` is a contender's array [tokens, vocab]."""
    log_probs = torch.from_numpy(logits).log_softmax(1)
    return float((expected_log_probs.exp() * (expected_log_probs - log_probs)).sum(1).mean())

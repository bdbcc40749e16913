import torch
from torch import Tensor

from graphswitch.ops.routing import SCORINGS
from graphswitch.ops.runtime.integers import round_up

from .launch import launch


def route_experts(
    logits: Tensor,
    top_k: int,
    scoring: str,
    normalise: bool,
    scale: float,
    bias: Tensor | None,
    groups: int,
    kept_groups: int,
) -> tuple[Tensor, Tensor]:
    experts, weights = (logits.new_empty(len(logits), top_k, dtype=dtype) for dtype in (torch.int64, torch.float32))
    numbers = SCORINGS.index(scoring), int(bool(normalise)), float(scale), int(groups), int(kept_groups)
    bias = logits.new_empty(0) if bias is None else bias
    threads = min(round_up(logits.shape[1], 32), 256)
    launch("routing", "route_experts", (len(logits),), threads, experts, weights, logits, bias, *numbers)
    return experts, weights


def expert_load(logits: Tensor, top_k: int, scoring: str) -> tuple[Tensor, Tensor]:
    order, scores = route_experts(logits, logits.shape[1], scoring, False, 1.0, None, 1, 1)
    ranks = order.argsort(1)
    return (ranks < top_k).sum(0), scores.gather(1, ranks).sum(0)

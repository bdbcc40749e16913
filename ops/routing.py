"""Which experts each token goes to."""

from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.registry import op

SCORINGS = ("softmax", "sigmoid")  # in the kernels' order
MAX_EXPERTS = 1024


@op(shapes={"logits": "float[tokens, experts]", "bias": "float[experts]"}, sums_over="experts", invariant_over="tokens")
def route_experts(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    normalise: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """Each token's experts [tokens, top_k], best first, and their float32 weights.

    Experts are chosen by score plus bias, ties by index. With groups, as in DeepSeek's `noaux_tc`, a group counts as
    the sum of its best two, and only the best groups' experts can be chosen. The weights are the scores without the
    bias, normalised to a sum of 1 if asked, times `scale`. Scores are worked out in float64 and rounded once.
    """
    scores = _scores(logits, scoring)
    choice = _nan_last(scores if bias is None else scores + bias.float())
    if groups > 1:
        grouped = choice.unflatten(1, (groups, logits.shape[1] // groups))
        group_scores = _nan_last(grouped.topk(2).values.sum(2))
        choice = grouped.masked_fill(_ranks(group_scores)[..., None] >= kept_groups, -torch.inf).flatten(1)
    experts = choice.argsort(descending=True, stable=True)[:, :top_k].clone()
    weights = scores.gather(1, experts).double()
    if normalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return experts, (weights * scale).float()


@op(shapes={"logits": "float[tokens, experts]"})
def expert_load(logits: Tensor, top_k: int, scoring: str = "softmax") -> tuple[Tensor, Tensor]:
    """For a load-balancing loss: how many tokens would choose each expert with no bias, and the sum of its scores."""
    scores = _scores(logits, scoring)
    return (_ranks(_nan_last(scores)) < top_k).sum(0), scores.sum(0)


def _scores(logits: Tensor, scoring: str) -> Tensor:
    return (logits.double().softmax(1) if scoring == "softmax" else logits.double().sigmoid()).float()


def _nan_last(values: Tensor) -> Tensor:
    return values.masked_fill(values.isnan(), -torch.inf)


def _ranks(values: Tensor) -> Tensor:
    """Each value's place in its row, with 0 for the largest. Ties go by index."""
    return values.argsort(descending=True, stable=True).argsort()


@route_experts.check
def _check_routing(
    logits: Tensor, top_k: int, scoring: str, normalise: bool, scale: float, bias: Any, groups: int, kept_groups: int
) -> None:
    _check(logits, top_k, scoring, groups, kept_groups)


@expert_load.check
def _check(logits: Tensor, top_k: int, scoring: str, groups: int = 1, kept: int = 1) -> None:
    experts = logits.shape[1]
    if scoring not in SCORINGS:
        raise ValueError(f"scoring must be one of {', '.join(SCORINGS)}, but is {scoring!r}")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"there must be 1 to {MAX_EXPERTS:,} experts, but there are {experts:,}")
    if not 1 <= kept <= groups or experts % groups or (groups > 1 and experts < 2 * groups):
        raise ValueError(f"cannot keep {kept} of {groups} equal groups, each of two or more of the {experts} experts")
    if not 1 <= top_k <= experts // groups * kept:
        raise ValueError(f"top_k must be from 1 to {experts // groups * kept}, but is {top_k}")


def _load_inputs(draw: Draw, experts: int | None = None, max_top_k: int | None = None) -> dict[str, Any]:
    experts = experts or draw.size(1, 70)
    logits = draw.floats(draw.size(0, 9), experts, scale=draw.choice([1.0, 30.0]))
    return {
        "logits": draw.place(logits.round()) if draw.flag() else logits,
        "top_k": draw.size(1, min(max_top_k or experts, 9)),
        "scoring": draw.choice(SCORINGS),
    }


expert_load.inputs(_load_inputs)


@route_experts.inputs
def _route_inputs(draw: Draw) -> dict[str, Any]:
    groups, size = draw.choice([1, 2, 8]), draw.size(2, 33)
    kept = draw.size(1, groups)
    return _load_inputs(draw, experts=groups * size, max_top_k=kept * size) | {
        "normalise": draw.flag(),
        "scale": draw.choice([1.0, 2.5]),
        "bias": draw.place(draw.floats(groups * size) - draw.choice([0, 3])) if draw.flag() else None,
        "groups": groups,
        "kept_groups": kept,
    }


expert_load.terms = lambda arguments: sum(arguments["logits"].shape)  # over the experts, and then the tokens

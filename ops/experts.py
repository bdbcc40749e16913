"""A mixture of experts: the linear layers of each token's experts, and the weighted sum of their results."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .matmul import Dense, check_dense
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range

T = TypeVar("T")

ROUTED_SHAPES = {"x": "float[tokens, copies, inputs]", "experts": "int64[tokens, choices]"}


@op(shapes=ROUTED_SHAPES, sums_over="inputs", invariant_over="tokens")
def routed_linear(x: Tensor, weights: Sequence[Dense], experts: Tensor | None = None, parts: int = 1) -> Tensor:
    """`linear` with each of a token's experts, as [tokens, choices, outputs]. Kernels read only the chosen ones.

    x has a row for each choice, or one for all. Each weight is a stack [experts, outputs, inputs], with biases
    [experts, outputs], and the stacks follow each other. The list may hold several `parts` of equal length, such as
    gate and up, whose results lie side by side. Without `experts`, row i takes expert i: a matrix for each head.
    """
    stacks = []
    for w in weights:
        bias = 0 if w.bias is None else w.bias.float()[:, None]
        stacks.append(torch.einsum("tci,eoi->teco", x.float(), w.matrix.float()) + bias)
    return select_experts(stacks, experts, parts).to(x.dtype)


def _split_into_parts(items: Sequence[T], parts: int) -> list[list[T]]:
    size = len(items) // parts
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def select_experts(stacks: Sequence[Tensor], experts: Tensor | None, parts: int) -> Tensor:
    """Pick the chosen experts from each stack's results for all experts [tokens, experts, copies, outputs]."""
    results = torch.cat([torch.cat(part, dim=1) for part in _split_into_parts(stacks, parts)], dim=3)
    tokens, _, copies, outputs = results.shape
    if experts is None:
        experts = torch.arange(copies, device=results.device).expand(tokens, copies)
    by_choice = results.expand(-1, -1, experts.shape[1], -1)  # [tokens, experts, choices, outputs]
    return by_choice.gather(1, experts[:, None, :, None].expand(-1, -1, -1, outputs))[:, 0]


def check_routes(x: Tensor, stacks: Sequence[tuple[int, ...]], experts: Tensor | None, parts: int) -> None:
    """Each stack is given as its (experts, outputs)."""
    if type(parts) is not int or parts < 1 or len(stacks) % parts:
        raise ValueError(f"{len(stacks)} weights do not make {parts!r} equal parts")
    by_part = _split_into_parts(stacks, parts)
    expert_counts = {sum(count for count, _ in part) for part in by_part}
    has_mixed_outputs = any(len({outputs for _, outputs in part}) > 1 for part in by_part)
    if len(expert_counts) > 1 or 0 in expert_counts or has_mixed_outputs:
        raise ValueError("each part needs the same number of experts, and a part's stacks the same outputs")
    (count,) = expert_counts
    copies = x.shape[1]
    if experts is None:
        if copies != count:
            raise ValueError(f"without experts, x needs a row for each of the {count} matrices, not {copies}")
        return
    if copies not in (1, experts.shape[1]):
        raise ValueError(f"x must have 1 row for each token, or {experts.shape[1]}, but has {copies}")
    check_range("experts", experts, 0, count)


@routed_linear.check
def _check(x: Tensor, weights: Sequence[Dense], experts: Tensor | None, parts: int) -> None:
    shapes = {"x": "T[tokens, copies, inputs]", "matrix": "T[experts, outputs, inputs]", "bias": "T[experts, outputs]"}
    check_dense(x, weights, shapes)
    check_routes(x, [weight.matrix.shape[:2] for weight in weights], experts, parts)


def draw_routes(draw: Draw, inputs: int) -> tuple[dict[str, Any], list[tuple[int, int]]]:
    """All the arguments except the weights, and the (experts, outputs) that each weight must have."""
    tokens, parts = draw.size(0, draw.choice([3, 12, 90])), draw.size(1, 2)
    counts = [draw.size(1, 3) for _ in range(draw.size(1, 2))]
    experts = draw.integers(tokens, draw.size(1, 3), low=0, end=sum(counts)) if draw.size(0, 3) < 3 else None
    copies = sum(counts) if experts is None else draw.choice([1, experts.shape[1]])
    widths = [draw.size(1, 70) for _ in range(parts)]
    stacks = [(count, outputs) for outputs in widths for count in counts]
    return {"x": draw.floats(tokens, copies, inputs), "experts": experts, "parts": parts}, stacks


@routed_linear.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    inputs = draw.size(1, draw.choice([40, 200]))
    arguments, stacks = draw_routes(draw, inputs)
    weights = [
        Dense(draw.floats(*stack, inputs, scale=inputs**-0.5), draw.floats(*stack) if draw.flag() else None)
        for stack in stacks
    ]
    return arguments | {"weights": weights}


@op(
    shapes={"y": "T[tokens, choices, hidden]", "weights": "float32[tokens, choices]", "shared": "T[tokens, hidden]"},
    sums_over="choices",
    invariant_over="tokens",
)
def combine_experts(y: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
    """The weighted sum of each token's experts, plus the shared expert's result, in float32."""
    total = (y.float() * weights[..., None]).sum(1)
    return total if shared is None else total + shared


@combine_experts.inputs
def _combine_inputs(draw: Draw) -> dict[str, Any]:
    tokens, choices, hidden = draw.size(0, 9), draw.size(1, 8), draw.size(1, draw.choice([70, 1100]))
    return {
        "y": draw.floats(tokens, choices, hidden),
        "weights": draw.floats(tokens, choices, dtype=torch.float32, scale=0.3),
        "shared": draw.floats(tokens, hidden) if draw.flag() else None,
    }


@op(
    shapes={"weights": "float32[tokens, choices]", "experts": "int64[tokens, choices]", "scales": "float[count]"},
    sums_over="choices",
    invariant_over="tokens",
)
def reweigh_experts(
    weights: Tensor, experts: Tensor, floor: float, scale: float, scales: Tensor | None = None
) -> Tensor:
    """Each token's weights, divided by their sum plus `floor`, times `scale`, and times their experts' `scales`."""
    shares = weights / (weights.sum(1, keepdim=True) + floor) * scale
    return shares if scales is None else shares * scales[experts]


@reweigh_experts.check
def _check_scales(weights: Tensor, experts: Tensor, floor: float, scale: float, scales: Tensor | None) -> None:
    if scales is not None:
        check_range("experts", experts, 0, len(scales))


@reweigh_experts.inputs
def _reweigh_inputs(draw: Draw) -> dict[str, Any]:
    shape, count = (draw.size(0, 9), draw.size(1, 20)), draw.size(1, 40)
    return {
        "weights": draw.place(draw.floats(*shape, dtype=torch.float32).sigmoid()),
        "experts": draw.integers(*shape, low=0, end=count),
        "floor": draw.choice([0.0, 1e-6, 0.5]),
        "scale": draw.choice([1.0, 2.5]),
        "scales": draw.floats(count) if draw.flag() else None,
    }

"""Mends the logits of a quantised output layer, where they decide the token."""

from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.registry import op

MAX_COUNT = 64


@op(
    shapes={
        "logits": "float32[tokens, vocab]",
        "x": "float[tokens, hidden]",
        "matrix": "float[vocab, hidden]",
        "bias": "float[vocab]",
    },
    mutates=["logits"],
    sums_over="hidden",
    invariant_over="tokens",
)
def rescore_best(logits: Tensor, x: Tensor, matrix: Tensor, count: int, bias: Tensor | None = None) -> None:
    """Replace each row's `count` highest logits, and any that tie with those, by x @ matrix.T + bias in float32."""
    exact = x.float() @ matrix.float().T
    if bias is not None:
        exact = exact + bias.float()
    logits.copy_(torch.where(logits >= logits.topk(count).values[:, -1:], exact, logits))


@rescore_best.check
def _check(logits: Tensor, x: Tensor, matrix: Tensor, count: int, bias: Tensor | None) -> None:
    if not 1 <= count <= min(MAX_COUNT, len(matrix)) or x.shape[1] == 0:
        raise ValueError(f"count must be from 1 to {min(MAX_COUNT, len(matrix))}, and x must have a column")


@rescore_best.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    tokens, vocab, hidden = draw.size(0, 4), draw.size(1, draw.choice([20, 700])), draw.size(1, 90)
    logits = draw.floats(tokens, vocab, dtype=torch.float32, scale=3)
    return {
        "logits": draw.place(logits.round()) if draw.flag() else logits,
        "x": draw.floats(tokens, hidden),
        "matrix": draw.floats(vocab, hidden, scale=hidden**-0.5),
        "count": draw.size(1, min(vocab, MAX_COUNT)),
        "bias": draw.floats(vocab) if draw.flag() else None,
    }

"""All that the host needs of a plain step, in one small tensor."""

from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.registry import op


@op(
    shapes={"tokens": "int64[rows]", "finish": "int64[rows]", "scores": "float32[rows, vocab]"},
    exact=True,
    invariant_over="rows",
)
def step_outcomes(tokens: Tensor, finish: Tensor, scores: Tensor) -> Tensor:
    """[rows, 3]: each row's token, its stop flag, and 1 if the token is out of range or scores NaN or -inf."""
    clamped = tokens.clamp(0, scores.shape[1] - 1)
    is_valid = (clamped == tokens) & (scores.gather(1, clamped[:, None])[:, 0] > -torch.inf)
    return torch.stack([tokens, finish, (~is_valid).long()], 1)


@step_outcomes.check
def _check(tokens: Tensor, finish: Tensor, scores: Tensor) -> None:
    if not scores.shape[1]:
        raise ValueError("scores need at least one column")


@step_outcomes.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    rows, vocab = draw.size(0, 70), draw.size(1, 9)
    non_finite = torch.tensor([0, 0, torch.nan, torch.inf, -torch.inf])[draw.integers(rows, vocab, low=0, end=5)]
    return {
        "tokens": draw.integers(rows, low=-1, end=vocab + 1),
        "finish": draw.integers(rows, low=0, end=5),
        "scores": draw.place(draw.floats(rows, vocab, dtype=torch.float32) + non_finite),
    }

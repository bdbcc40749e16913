"""Log-probabilities of a few tokens in each row, with no copy of the whole vocabulary's."""

from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range


@op(shapes={"logits": "float32[rows, vocab]", "tokens": "int64[rows]"}, sums_over="vocab", invariant_over="rows")
def token_logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's log-softmax at its token [rows], and at its `count` likeliest [rows, count], and the ids of those.

    Of tokens with equal logits, the lowest id comes first. NaN is the highest logit.
    """
    logprobs = logits.log_softmax(1)
    ids = (logits if count else logits[:, :0]).sort(dim=1, descending=True, stable=True).indices[:, :count].contiguous()
    return logprobs.gather(1, tokens[:, None])[:, 0], logprobs.gather(1, ids), ids


@token_logprobs.check
def _check(logits: Tensor, tokens: Tensor, count: int) -> None:
    if not 0 <= count <= logits.shape[1] or not logits.shape[1]:
        raise ValueError(f"count must be from 0 to {logits.shape[1]}, and logits must have a column")
    if tokens.is_cpu:
        check_range("tokens", tokens, 0, logits.shape[1])


@token_logprobs.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    rows, vocab = draw.size(0, 5), draw.size(1, draw.choice([20, 3000]))
    logits = draw.floats(rows, vocab, dtype=torch.float32, scale=3)
    return {
        "logits": draw.place(logits.round()) if draw.flag() else logits,
        "tokens": draw.integers(rows, low=0, end=vocab),
        "count": draw.size(0, min(vocab, 70)),
    }

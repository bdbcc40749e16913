"""Changes to the logits that depend on a row's tokens so far."""

from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw, draw_per_row
from .runtime.registry import op
from .runtime.shapes import check_range


@op(
    shapes={
        "logits": "float[rows, vocab]",
        "history": "int64[rows, length]",
        "lengths": "int64[rows]",
        "prompt_lens": "int64[rows]",
        "repetition": "float32[rows]",
        "frequency": "float32[rows]",
        "presence": "float32[rows]",
        "banned_ids": "int64[rows, bans]",
        "banned_until": "int64[rows, bans]",
        "allowed_ids": "int64[rows, allowed]",
    },
    exact=True,
    invariant_over="rows",
)
def apply_penalties(
    logits: Tensor,
    history: Tensor,
    lengths: Tensor,
    prompt_lens: Tensor,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    banned_ids: Tensor,
    banned_until: Tensor,
    allowed_ids: Tensor | None = None,
) -> Tensor:
    """Penalise the tokens among each row's first `lengths` of history, giving new float32 logits.

    A token in the prompt or the output gets x * repetition if x < 0, else x / repetition. One that is
    `count` times in the output then gets x - count * frequency - presence. A banned id gets -inf while the
    output is shorter than its `banned_until`: the minimum length for an end token, or a huge number to ban it always.
    A row that lists `allowed_ids` gets -inf for all others. Ids outside the vocabulary, such as -1, are padding.
    """
    position = torch.arange(history.shape[1], device=history.device)
    in_history = position < lengths[:, None]
    seen = _count(logits, history, in_history) > 0
    count = _count(logits, history, in_history & (position >= prompt_lens[:, None]))
    x = logits.float()
    x = torch.where(seen, torch.where(x < 0, x * repetition[:, None], x / repetition[:, None]), x)
    x = torch.where(count > 0, x - count * frequency[:, None] - presence[:, None], x)
    banned = _count(logits, banned_ids, (lengths - prompt_lens)[:, None] < banned_until) > 0
    if allowed_ids is not None:
        allowed = _count(logits, allowed_ids, allowed_ids >= 0) > 0
        banned = banned | (allowed.any(1, keepdim=True) & ~allowed)
    return x.masked_fill(banned, -torch.inf)


def _count(logits: Tensor, ids: Tensor, chosen: Tensor) -> Tensor:
    """How often each token of the vocabulary is among a row's chosen ids."""
    chosen = chosen & (ids >= 0) & (ids < logits.shape[1])
    return torch.zeros_like(logits, dtype=torch.float32).scatter_add(1, ids.where(chosen, 0), chosen.float())


def check_vocabulary(logits: Tensor, *_: Any) -> None:
    if not 0 < logits.shape[1] <= 2**24:
        raise ValueError(f"the vocabulary must have 1 to {2**24:,} tokens, but has {logits.shape[1]:,}")


@apply_penalties.check
def _check(logits: Tensor, history: Tensor, lengths: Tensor, *_: Any) -> None:
    check_vocabulary(logits)
    check_range("lengths", lengths, 0, history.shape[1] + 1)


@apply_penalties.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    rows, vocab, length, bans = draw.size(0, 5), draw.size(1, 60), draw.size(1, 30), draw.size(0, 3)
    return {
        "logits": draw.floats(rows, vocab, scale=3),
        "history": draw.integers(rows, length, low=-1, end=vocab + 1),
        "lengths": draw.integers(rows, low=0, end=length + 1),
        "prompt_lens": draw.integers(rows, low=0, end=length + 1),
        "repetition": draw_per_row(draw, rows, [1, 1.3, 0.7]),
        "frequency": draw_per_row(draw, rows, [0, 0.3, -0.5]),
        "presence": draw_per_row(draw, rows, [0, 0.25, -1.1]),
        "banned_ids": draw.integers(rows, bans, low=-1, end=vocab + 1),
        "banned_until": draw.integers(rows, bans, low=0, end=length),
        "allowed_ids": draw.integers(rows, draw.size(0, 3), low=-vocab, end=vocab + 1) if draw.flag() else None,
    }

"""Rotary angles that take other frequencies past a length: LongRoPE."""

from typing import Any

import torch
from torch import Tensor

from .packing import check_query_starts, locate_tokens, query_starts_of
from .runtime.draw import Draw
from .runtime.registry import op


@op(
    shapes={
        "positions": "int64[tokens]",
        "query_starts": "int64[starts]",
        "lengths": "int64[rows]",
        "short": "F[pairs]",
        "long": "F[pairs]",
    }
)
def long_rope_angles(
    positions: Tensor, query_starts: Tensor, lengths: Tensor, short: Tensor, long: Tensor, trained: int, scale: float
) -> Tensor:
    """As `rope_angles`, with the frequencies `long` where max(the row's length, position + 1) is past `trained`."""
    row, _, _ = locate_tokens(query_starts, positions.shape[0])
    is_long = torch.maximum(lengths[row], positions + 1) > trained
    angles = positions[:, None].float() * long.where(is_long[:, None], short).float()
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale


@long_rope_angles.check
def _check(positions: Tensor, starts: Tensor, lengths: Tensor, *_: Any) -> None:
    check_query_starts(starts, len(positions), rows=len(lengths))


@long_rope_angles.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    query_lens, pairs = draw.integers(draw.size(1, 4), low=0, end=4), draw.size(1, 40)
    trained = draw.choice([4, 4096])
    return {
        "positions": draw.integers(int(query_lens.sum()) + draw.size(0, 2), low=0, end=2 * trained),
        "query_starts": draw.place(query_starts_of(query_lens)),
        "lengths": draw.integers(len(query_lens), low=0, end=2 * trained),
        "short": draw.floats(pairs),
        "long": draw.floats(pairs),
        "trained": trained,
        "scale": draw.choice([1.0, 1.19]),
    }

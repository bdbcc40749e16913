"""What the ranks of a tensor-parallel group compute together. Each of them gets the same bits.

All three are made of one all-gather. A ring's all-reduce would move less, but with three ranks or more the order of
its sum depends on where an element lies, and so on the batch.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from .runtime.draw import Draw
from .runtime.registry import op

ALONE = 0  # the group of one rank, which needs no torch.distributed
GROUPS: dict[int, Any] = {ALONE: None}
"""torch's process groups, by the numbers that ops take. Compiled code can hold a number."""

Gather = Callable[[Tensor, int], Sequence[Tensor]]
"""An all-gather. The kernels differ from the definitions only in the one that they pass."""


def all_gather(x: Tensor, group: int) -> Sequence[Tensor]:
    """Each rank's x, in rank order, as new tensors."""
    if group == ALONE:
        return [x.clone(memory_format=torch.contiguous_format)]
    parts = x.new_empty(GROUPS[group].size(), *x.shape).unbind()
    distributed.all_gather(list(parts), x.contiguous(), GROUPS[group])
    return parts


def sum_gathered(gather: Gather, x: Tensor, group: int) -> Tensor:
    first, *others = gather(x, group)
    return sum(others, first)


def take_gathered(gather: Gather, x: Tensor, token_ids: Tensor, bounds: Sequence[int], group: int) -> Tensor:
    rows, *others = gather(x, group)
    for first_id, theirs in zip(bounds[1:-1], others, strict=True):
        rows = theirs.where(token_ids[:, None] >= first_id, rows)
    return rows


def join_gathered(gather: Gather, x: Tensor, bounds: Sequence[int], group: int) -> Tensor:
    widths = [end - start for start, end in pairwise(bounds)]
    parts = gather(functional.pad(x, (0, max(widths) - x.shape[1])), group)
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


@op(shapes={"x": "float32[tokens, hidden]"}, exact=True, invariant_over="tokens")
def sum_over_ranks(x: Tensor, group: int) -> Tensor:
    """Every rank's x, added in rank order."""
    return sum_gathered(all_gather, x, group)


@op(shapes={"x": "float32[tokens, hidden]", "token_ids": "int64[tokens]"}, exact=True, invariant_over="tokens")
def take_from_owners(x: Tensor, token_ids: Tensor, bounds: Sequence[int], group: int) -> Tensor:
    """Each token's row of x, from the rank that has its id: rank r has the ids from bounds[r] to bounds[r + 1]."""
    return take_gathered(all_gather, x, token_ids, bounds, group)


@op(shapes={"x": "float32[tokens, width]"}, exact=True, invariant_over="tokens")
def join_over_ranks(x: Tensor, bounds: Sequence[int], group: int) -> Tensor:
    """Every rank's x side by side: rank r gives the columns from bounds[r] to bounds[r + 1]."""
    return join_gathered(all_gather, x, bounds, group)


@op(shapes={"token_ids": "int64[tokens]"}, exact=True, invariant_over="tokens")
def own_rows(token_ids: Tensor, start: int, end: int) -> Tensor:
    """Each id's row in a table of the ids from start to end. Another rank's id gets the nearest row."""
    return token_ids.clamp(start, end - 1) - start


@sum_over_ranks.inputs
def _sum_inputs(draw: Draw) -> dict[str, Any]:
    return {"x": draw.floats(draw.size(0, 9), draw.size(1, 70), dtype=torch.float32), "group": ALONE}


@take_from_owners.inputs
def _take_inputs(draw: Draw) -> dict[str, Any]:
    x = _sum_inputs(draw)["x"]
    return {"x": x, "token_ids": draw.integers(len(x), low=0, end=20), "bounds": [0, 20], "group": ALONE}


@join_over_ranks.inputs
def _join_inputs(draw: Draw) -> dict[str, Any]:
    x = _sum_inputs(draw)["x"]
    return {"x": x, "bounds": [0, x.shape[1]], "group": ALONE}


@own_rows.inputs
def _row_inputs(draw: Draw) -> dict[str, Any]:
    return {"token_ids": draw.integers(draw.size(0, 9), low=0, end=20), "start": draw.size(0, 9), "end": 12}

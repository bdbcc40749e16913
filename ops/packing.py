"""Between a padded batch of rows and the single row of tokens that a step works on."""

from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.integers import ceil_div
from .runtime.registry import op
from .runtime.shapes import check_range


def locate_tokens(query_starts: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed token: its row, its offset in the row's query, and whether it is real, not padding."""
    index = torch.arange(tokens, device=query_starts.device)
    row = (index[:, None] >= query_starts[1:-1]).sum(1)
    return row, index - query_starts[row], index < query_starts[-1]


def query_starts_of(query_lens: Tensor) -> Tensor:
    """The cumulative lengths [rows + 1], from 0."""
    return torch.cat([query_lens.new_zeros(1), query_lens.cumsum(0)])


def check_query_starts(query_starts: Tensor, tokens: int, rows: int | None = None) -> None:
    if rows is not None and len(query_starts) != rows + 1:
        raise ValueError(f"query_starts must have rows + 1 = {rows + 1} entries, but has {len(query_starts)}")
    if len(query_starts) < 2:
        raise ValueError("query_starts needs at least one row, and so two entries")
    if not query_starts.is_cpu:
        return
    check_range("query_starts[0]", query_starts[:1], 0, 1)
    check_range("query_starts", query_starts, 0, tokens + 1)
    check_range("a row's query length", query_starts.diff(), 0, tokens + 1)


@op(
    shapes={
        "history": "int64[rows, length]",
        "computed": "int64[rows]",
        "query_lens": "int64[rows]",
        "block_tables": "int64[rows, width]",
    },
    exact=True,
)
def pack_tokens(
    history: Tensor, computed: Tensor, query_lens: Tensor, block_tables: Tensor, block_size: int, tokens: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Lay the next `query_lens` tokens of each row, those after its first `computed`, end to end.

    Returns token_ids, positions and slot_mapping, each [tokens]; the cumulative lengths query_starts
    [rows + 1]; and seq_lens [rows]. Padding tokens have token 0, position 0 and slot -1.
    """
    query_starts = query_starts_of(query_lens)
    row, offset, real = locate_tokens(query_starts, tokens)
    positions = torch.where(real, computed[row] + offset, 0)
    token_ids = torch.where(real, history[row, positions], 0)
    slots = block_tables[row, positions // block_size] * block_size + positions % block_size
    return token_ids, positions, torch.where(real, slots, -1), query_starts, computed + query_lens


@pack_tokens.check
def _check_pack(
    history: Tensor, computed: Tensor, query_lens: Tensor, block_tables: Tensor, block_size: int, tokens: int
) -> None:
    if not isinstance(block_size, int) or not isinstance(tokens, int) or block_size < 1 or tokens < 0:
        raise ValueError(f"block_size must be a positive integer and tokens a count, not {block_size}, {tokens}")
    if 0 in (*history.shape, *block_tables.shape):
        raise ValueError("history and block_tables need at least one row and one column")
    if not history.is_cpu:
        return
    capacity = min(history.shape[1], block_tables.shape[1] * block_size)
    check_range("computed", computed, 0, capacity + 1)
    check_range("query_lens", query_lens, 0, capacity + 1)
    check_range("computed + query_lens", computed + query_lens, 0, capacity + 1)
    check_range("the sum of query_lens", query_lens.sum(), 0, tokens + 1)


@pack_tokens.inputs
def _pack_inputs(draw: Draw) -> dict[str, Any]:
    rows, block_size, half = draw.size(1, 6), draw.size(1, 9), draw.size(1, 12)
    query_lens = draw.integers(rows, low=0, end=half + 1)
    return {
        "history": draw.integers(rows, 2 * half, low=0, end=2**40),
        "computed": draw.integers(rows, low=0, end=half + 1),
        "query_lens": query_lens,
        "block_tables": draw.integers(rows, ceil_div(2 * half, block_size), low=0, end=2**33),
        "block_size": block_size,
        "tokens": int(query_lens.sum()) + draw.size(0, 3),
    }


@op(shapes={"x": "float[tokens, hidden]", "query_starts": "int64[starts]"}, exact=True)
def last_tokens(x: Tensor, query_starts: Tensor) -> Tensor:
    """Pick each row's last token from packed x, giving [rows, hidden]. A row with no tokens gets zeros."""
    padded = torch.cat([x.new_zeros(1, x.shape[1]), x])
    return padded[torch.where(query_starts.diff() > 0, query_starts[1:], 0)]


@last_tokens.check
def _check_last(x: Tensor, query_starts: Tensor) -> None:
    check_query_starts(query_starts, len(x))


@last_tokens.inputs
def _last_inputs(draw: Draw) -> dict[str, Any]:
    query_lens = draw.integers(draw.size(1, 6), low=0, end=5)
    return {
        "x": draw.floats(int(query_lens.sum()) + draw.size(0, 2), draw.size(1, 70)),
        "query_starts": draw.place(query_starts_of(query_lens)),
    }

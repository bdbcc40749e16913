"""Causal grouped-query attention over the paged cache."""

from typing import Any

import torch
from torch import Tensor

from .packing import check_query_starts, locate_tokens
from .rope import CACHE_SHAPES, check_cache
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range

_MAX_SCORES = 2**24  # past so many, unwritten slots are left out; a GPU's padded tables have a million
ATTENTION_SHAPES = {
    "q": "T[tokens, heads, head_dim]",
    "key_cache": CACHE_SHAPES["key_cache"],
    "value_cache": "T[blocks, kv_heads, block_size, value_dim]",
    "block_tables": "int64[rows, width]",
    "query_starts": "int64[starts]",
    "seq_lens": "int64[rows]",
}


@op(shapes=ATTENTION_SHAPES)
def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
) -> Tensor:
    """Attend from each packed query to its row's cache, up to its own position: [tokens, heads * value_dim].

    A row's queries are the last of its `seq_lens` tokens, so prefill, chunks and decode mix freely. Slots
    past a row's length may hold anything. Padding tokens get zeros. With a window, a query sees only that many
    tokens, itself included. The caches may be two views of one latent cache. Works in float32; rounds once.
    """
    return attend(q, key_cache, value_cache, (block_tables, query_starts, seq_lens), scale, window)


def attend(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    places: tuple[Tensor, Tensor, Tensor],
    scale: float,
    window: int,
    cap: float | None = None,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
) -> Tensor:
    (tokens, heads, _), (block_tables, query_starts, seq_lens) = q.shape, places
    _, kv_heads, _, block_size = key_cache.shape
    rows, width = block_tables.shape
    key_row = torch.arange(rows, device=q.device).repeat_interleave(width * block_size)
    key_position = torch.arange(width * block_size, device=q.device).repeat(rows)
    written = key_position < seq_lens[key_row]
    if _can_be_read(written) and tokens * heads * written.shape[0] > _MAX_SCORES:
        key_row, key_position, written = key_row[written], key_position[written], written[written]
    block = torch.where(written, block_tables[key_row, key_position // block_size], 0)
    k = key_cache[block, :, :, key_position % block_size].float()  # [keys, kv_heads, head_dim]
    v = value_cache[block, :, key_position % block_size].float().where(written[:, None, None], 0)

    row, offset, real = locate_tokens(query_starts, tokens)
    position = (seq_lens - query_starts.diff())[row] + offset
    newest = position if ahead is None else position + ahead
    visible = real[:, None] & (row[:, None] == key_row) & (key_position <= newest[:, None])
    if window:
        visible = visible & (key_position > position[:, None] - window)
    scores = torch.einsum("thgd,shd->hgts", q.float().unflatten(1, (kv_heads, heads // kv_heads)), k) * scale
    scores = (scores if cap is None else torch.tanh(scores / cap) * cap).where(visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().reshape(kv_heads, -1, 1, 1).expand(-1, -1, tokens, 1)], dim=-1)
    weights = scores.softmax(-1)[..., : written.shape[0]].where(visible, 0)
    return torch.einsum("hgts,shd->thgd", weights, v).reshape(tokens, heads * v.shape[2]).to(q.dtype)


def _can_be_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def attention_terms(arguments: dict[str, Any]) -> int:
    """A score sums over a head, and a result over the scores that its query sees."""
    context = max(arguments["seq_lens"].tolist(), default=0)
    return int(arguments["q"].shape[2] + min(context, arguments["window"] or context))


paged_attention.terms = attention_terms


@paged_attention.check
def check_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    tables: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int,
) -> None:
    check_cache(key_cache)
    if not 0 < value_cache.shape[3] <= q.shape[2]:
        raise ValueError(f"a value must have 1 to {q.shape[2]} dims, as a key has, but has {value_cache.shape[3]}")
    if type(window) is not int or not 0 <= window < 2**31:
        raise ValueError(f"window must be a count of tokens, or 0 for none, but is {window!r}")
    blocks, kv_heads, _, block_size = key_cache.shape
    rows, width = tables.shape
    if q.shape[1] % kv_heads:
        raise ValueError(f"q has {q.shape[1]} heads, which is not a multiple of the cache's {kv_heads}")
    if len(starts) != rows + 1:
        raise ValueError(f"query_starts must have rows + 1 = {rows + 1} entries, but has {len(starts)}")
    check_query_starts(starts, len(q))
    if not q.is_cpu:
        return
    check_range("seq_lens", seq_lens, 0, width * block_size + 1)
    check_range("seq_lens less the query lengths", seq_lens - starts.diff(), 0, width * block_size + 1)
    used = torch.arange(width, device=q.device) * block_size < seq_lens[:, None]
    check_range("block_tables", tables.where(used, 0), 0, blocks)


@paged_attention.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    return draw_attention(draw, is_latent=draw.size(0, 3) == 3)


def draw_attention(draw: Draw, is_latent: bool) -> dict[str, Any]:
    rows, kv_heads, group = draw.size(1, 3), draw.size(1, 3), draw.choice([1, 2, 3, 7, 32])
    head_dim, block_size = draw.choice([6, 16, 40, 64, 80, 96, 128, 256]), draw.choice([1, 4, 5, 16, 32, 48])
    longest = draw.choice([1, 5, 40]) if group < 32 else 2
    query_lens = torch.tensor([draw.size(0, longest) for _ in range(rows)])
    seq_lens = query_lens + torch.tensor([draw.choice([0, 9, 120, 270]) + draw.size(0, 9) for _ in range(rows)])
    width = int(seq_lens.max()) // block_size + draw.size(1, 2)
    tables = draw.permutation(rows * width).view(rows, width)

    unwritten = torch.empty(rows * width, block_size, dtype=torch.bool)
    unwritten[tables] = torch.arange(width * block_size).view(width, block_size) >= seq_lens[:, None, None]
    keys = draw.floats(rows * width, kv_heads, head_dim, block_size)
    keys = keys.masked_fill(unwritten[:, None, None, :], torch.nan)
    values = draw.floats(rows * width, kv_heads, block_size, head_dim * 2 // 3 if is_latent else head_dim)
    return {
        "q": draw.floats(int(query_lens.sum()) + draw.size(0, 2), kv_heads * group, head_dim),
        "key_cache": draw.place(keys.mT, dense=True).mT if is_latent else draw.place(keys, dense=True),
        "value_cache": draw.place(values.masked_fill(unwritten[:, None, :, None], torch.nan), dense=True),
        "block_tables": draw.place(tables.masked_fill(unwritten[tables, 0], -1)),
        "query_starts": draw.place(torch.cat([query_lens.new_zeros(1), query_lens.cumsum(0)])),
        "seq_lens": draw.place(seq_lens),
        "scale": head_dim**-0.5 * draw.choice([1, 2]),
        "window": draw.choice([0, 0, 1, 7, 130]),
    }

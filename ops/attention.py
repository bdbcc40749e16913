"""Causal grouped-query attention over the paged cache."""

from typing import Any

import torch
from torch import Tensor

from .packing import check_query_starts, locate_tokens, query_starts_of
from .paged_cache import check_cache
from .quantised_cache import QUANTISED_CACHE_SHAPES, draw_quantised_cache
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range

_MAX_SCORES = 2**24  # past so many, unwritten slots are left out; a GPU's padded tables have a million


@op(
    shapes={
        "q": "float[tokens, heads, head_dim]",
        "key_cache": "any[blocks, kv_heads, head_dim, block_size]",
        "value_cache": "any[blocks, kv_heads, block_size, value_dim]",
        "block_tables": "int64[rows, width]",
        "query_starts": "int64[starts]",
        "seq_lens": "int64[rows]",
        "sinks": "float[heads]",
        "ahead": "int64[tokens]",
        "cache_scales": QUANTISED_CACHE_SHAPES["scales"],
    }
)
def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
    cap: float | None = None,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    """Attend from each packed query to its row's cache, up to its own position: [tokens, heads * value_dim].

    A row's queries are the last of its `seq_lens` tokens, so prefill, chunks and decode mix freely. Slots past a row's
    length may hold anything. Padding tokens get zeros. The caches have q's dtype, and may be two views of one latent
    cache. Works in float32; rounds once.

    Args:
        window: a query sees only this many tokens, itself included. 0 is no window.
        cap: each score s becomes cap * tanh(s / cap).
        sinks: for each head, one more score, whose value is zero.
        ahead: for each token, how many later tokens of its row it also sees, as an image's tokens do.
        cache_scales: the caches then hold the int8 codes of `quantised_cache_write`, and each key or value is its codes
            times its scale. The queries are not rounded.
    """
    if cache_scales is not None:
        key_cache = key_cache * cache_scales[:, :, 0, None, :]
        value_cache = value_cache * cache_scales[:, :, 1, :, None]
    tokens, heads, _ = q.shape
    _, kv_heads, block_size, value_dim = value_cache.shape
    rows, width = block_tables.shape

    # Every row's keys and values, end to end.
    key_row = torch.arange(rows, device=q.device).repeat_interleave(width * block_size)
    key_position = torch.arange(width * block_size, device=q.device).repeat(rows)
    written = key_position < seq_lens[key_row]
    if _can_read_on_host(written) and tokens * heads * written.shape[0] > _MAX_SCORES:
        key_row, key_position, written = key_row[written], key_position[written], written[written]
    block = torch.where(written, block_tables[key_row, key_position // block_size], 0)
    k = key_cache[block, :, :, key_position % block_size].float()  # [keys, kv_heads, head_dim]
    v = value_cache[block, :, key_position % block_size].float().where(written[:, None, None], 0)

    row, offset, real = locate_tokens(query_starts, tokens)
    position = (seq_lens - query_starts.diff())[row] + offset
    last_seen = position if ahead is None else position + ahead
    visible = real[:, None] & (row[:, None] == key_row) & (key_position <= last_seen[:, None])  # [tokens, keys]
    if window:
        visible = visible & (key_position > position[:, None] - window)

    grouped = q.float().unflatten(1, (kv_heads, heads // kv_heads))
    scores = torch.einsum("thgd,shd->hgts", grouped, k) * scale  # [kv_heads, group, tokens, keys]
    if cap is not None:
        scores = torch.tanh(scores / cap) * cap
    scores = scores.where(visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().reshape(kv_heads, -1, 1, 1).expand(-1, -1, tokens, 1)], dim=-1)
    weights = scores.softmax(-1)[..., : written.shape[0]].where(visible, 0)
    return torch.einsum("hgts,shd->thgd", weights, v).reshape(tokens, heads * value_dim).to(q.dtype)


def _can_read_on_host(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _terms(arguments: dict[str, Any]) -> int:
    """A score sums over a head, and a result over the scores that its query sees."""
    context = max(arguments["seq_lens"].tolist(), default=0)
    return int(arguments["q"].shape[2] + min(context, arguments["window"] or context))


paged_attention.terms = _terms


@paged_attention.check
def _check(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int,
    cap: float | None,
    sinks: Tensor | None,
    ahead: Tensor | None,
    cache_scales: Tensor | None,
) -> None:
    _check_caches(q, key_cache, value_cache, is_quantised=cache_scales is not None)
    if type(window) is not int or not 0 <= window < 2**31:
        raise ValueError(f"window must be a count of tokens, or 0 for none, but is {window!r}")
    if cap is not None and not cap > 0:
        raise ValueError(f"cap must be positive, or None, but is {cap!r}")
    blocks, _, _, block_size = key_cache.shape
    tokens, (rows, width) = len(q), block_tables.shape
    check_query_starts(query_starts, tokens, rows)
    if not q.is_cpu:
        return
    check_range("seq_lens", seq_lens, 0, width * block_size + 1)
    check_range("seq_lens less the query lengths", seq_lens - query_starts.diff(), 0, width * block_size + 1)
    used = torch.arange(width, device=q.device) * block_size < seq_lens[:, None]
    check_range("block_tables", block_tables.where(used, 0), 0, blocks)
    if ahead is not None:
        check_range("ahead", ahead, 0, tokens)
        check_range("the tokens of a row past `ahead`", _tokens_after(query_starts, tokens) - ahead, 0, tokens)


def _check_caches(q: Tensor, key_cache: Tensor, value_cache: Tensor, is_quantised: bool) -> None:
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        if is_quantised and cache.dtype != torch.int8:
            raise TypeError(f"with cache_scales, {name} must have dtype torch.int8, but has {cache.dtype}")
        if not is_quantised and cache.dtype != q.dtype:
            raise TypeError(f"without cache_scales, {name} must have the dtype of q, {q.dtype}, but has {cache.dtype}")
    check_cache(key_cache)
    _, heads, head_dim = q.shape
    _, kv_heads, _, value_dim = value_cache.shape
    if not 0 < value_dim <= head_dim:
        raise ValueError(f"a value must have 1 to {head_dim} dims, as a key has, but has {value_dim}")
    if is_quantised and value_dim != head_dim:
        raise ValueError(f"with cache_scales, a value must have a key's {head_dim} dims, but has {value_dim}")
    if heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the cache's {kv_heads}")


def _tokens_after(query_starts: Tensor, tokens: int) -> Tensor:
    """For each packed token, how many of its row's queries follow it."""
    row, offset, real = locate_tokens(query_starts, tokens)
    return (query_starts.diff()[row] - offset - 1).where(real, 0)


@paged_attention.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    cache_kind = draw.choice(["plain", "plain", "quantised", "quantised", "latent"])
    rows, kv_heads, group = draw.size(1, 3), draw.size(1, 3), draw.choice([1, 2, 3, 7, 32])
    head_dim, block_size = draw.choice([6, 16, 40, 64, 80, 96, 128, 256]), draw.choice([1, 4, 5, 16, 32, 48])
    value_dim = head_dim * 2 // 3 if cache_kind == "latent" else head_dim
    longest = draw.choice([1, 5, 40]) if group < 32 else 2
    query_lens = torch.tensor([draw.size(0, longest) for _ in range(rows)])
    query_starts = query_starts_of(query_lens)
    seq_lens = query_lens + torch.tensor([draw.choice([0, 9, 120, 270]) + draw.size(0, 9) for _ in range(rows)])
    tokens, heads = int(query_lens.sum()) + draw.size(0, 2), kv_heads * group
    width = int(seq_lens.max()) // block_size + draw.size(1, 2)
    blocks = rows * width
    block_tables = draw.permutation(blocks).view(rows, width)

    # Unwritten slots hold NaN, so a kernel that uses one is caught.
    unwritten = torch.empty(blocks, block_size, dtype=torch.bool)
    unwritten[block_tables] = torch.arange(width * block_size).view(width, block_size) >= seq_lens[:, None, None]
    if query_lens[0] > 1 and draw.flag():  # the first row's queries get a row each, as drafts do
        count = int(query_lens[0])
        block_tables = torch.cat([block_tables[:1].expand(count, -1), block_tables[1:]])
        seq_lens = torch.cat([seq_lens[0] + torch.arange(1 - count, 1), seq_lens[1:]])
        query_starts = torch.cat([torch.arange(count), query_starts[1:]])
    keys = draw.floats(blocks, kv_heads, head_dim, block_size).masked_fill(unwritten[:, None, None, :], torch.nan)
    values = draw.floats(blocks, kv_heads, block_size, value_dim).masked_fill(unwritten[:, None, :, None], torch.nan)
    cache_scales = None
    if cache_kind == "quantised":
        keys, values, cache_scales = draw_quantised_cache(draw, keys, values)
    elif cache_kind == "latent":  # a latent cache keeps each token's key contiguous
        keys, values = draw.place(keys.mT, dense=True).mT, draw.place(values, dense=True)
    else:
        keys, values = draw.place(keys, dense=True), draw.place(values, dense=True)

    arguments = {
        "q": draw.floats(tokens, heads, head_dim),
        "key_cache": keys,
        "value_cache": values,
        "block_tables": draw.place(block_tables.masked_fill(unwritten[block_tables, 0], -1)),
        "query_starts": draw.place(query_starts),
        "seq_lens": draw.place(seq_lens),
        "scale": head_dim**-0.5 * draw.choice([1, 2]),
        "window": draw.choice([0, 0, 1, 7, 130]),
        "cache_scales": cache_scales,
    }
    if draw.flag():  # most models have none of the other options, so half of the cases leave them all out
        arguments["cap"] = draw.choice([None, None, 50.0, 0.7])
        if draw.flag():
            arguments["sinks"] = draw.floats(heads, dtype=draw.choice([draw.dtype, torch.float32]), scale=4)
        if draw.flag():
            ahead = _tokens_after(query_starts, tokens).minimum(draw.integers(tokens, low=0, end=40))
            arguments["ahead"] = draw.place(ahead)
    return arguments

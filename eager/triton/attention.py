"""Flash attention over the paged cache. A query is one head of one token; those of a KV head are taken together.

Prefill gives each program a tile of one row's queries and their whole context. Decode has too few queries to
fill a GPU that way, so each program takes one span of one token's context, and a second kernel merges the spans.
Keys are always taken in runs at absolute positions, so within either kernel a query's bits are its own.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops.runtime.scope import is_invariant

from .tiles import capped, cdiv, contiguous, dot, next_power_of_2, program, row_of, run_of

_SPAN = 128  # a span has a whole number of these
_MAX_SPANS = 32
_MERGED = 16  # spans at a time
_GROUPED = 16  # query heads in a decode program
_FULL_GPU = 1024  # programs, past which splitting the context gains nothing


@triton.jit
def _attend(
    queries: tl.tensor, q_step: tl.tensor, is_real: tl.tensor, position: tl.tensor, newest: tl.tensor,
    window: tl.tensor, cap: tl.tensor,
    begin: tl.tensor, end: tl.tensor, table: tl.tensor, blocks: tl.tensor,
    keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple,
    scales: tl.tensor, kv_head: tl.tensor, kv_heads: tl.constexpr, scale: tl.tensor,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr, DIMS: tl.constexpr, TAIL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Queries [queries, 1] over keys [begin, end): the weighted values, the top score in bits, the weights' sum.

    A latent key is a little wider than its value, so the dims past DIMS are a second, narrow tile of TAIL.
    8-bit codes enter the products as they are, and their `scales` go into the scores and the weights.
    """
    dim = run_of(0, DIMS)
    keys, values = keys + kv_head * key_strides[1], values + kv_head * value_strides[1]
    q = tl.load(queries + dim[None, :] * q_step, is_real & (dim[None, :] < HEAD_DIM), 0.0)
    if TAIL > 0:
        extra = DIMS + run_of(0, TAIL)
        q_tail = tl.load(queries + extra[None, :] * q_step, is_real & (extra[None, :] < HEAD_DIM), 0.0)
    total = tl.zeros(q.shape, tl.float32)
    top, mass = tl.full((q.shape[0],), float("-inf"), tl.float32), tl.zeros((q.shape[0],), tl.float32)
    for run in range(begin // KEYS, tl.cdiv(end, KEYS)):
        key = run * KEYS + tl.arange(0, KEYS)
        # Keys are masked by whole blocks, which keeps their loads vectors; a stale one spoils only its own score.
        block = tl.load(table + key // BLOCK_SIZE, key // BLOCK_SIZE * BLOCK_SIZE < end, -1)
        is_held, offset = (block >= 0) & (block < blocks), (key % BLOCK_SIZE).to(tl.int64)
        slots = keys + (block * key_strides[0] + offset * key_strides[3])[None, :]
        k = tl.load(slots + dim[:, None] * key_strides[2], is_held[None, :] & (dim[:, None] < HEAD_DIM), 0.0)
        if scales is not None:
            k = k.to(tl.float32).to(q.dtype)
        scores = dot(q, k, tl.zeros((q.shape[0], KEYS), tl.float32))
        if scales is not None:
            key_scales = scales + (block * kv_heads + kv_head) * (2 * BLOCK_SIZE) + offset
            scores *= tl.load(key_scales, is_held, 0.0)[None, :]
        if TAIL > 0:
            k_tail = slots + extra[:, None] * key_strides[2]
            scores = dot(q_tail, tl.load(k_tail, is_held[None, :] & (extra[:, None] < HEAD_DIM), 0.0), scores)
        is_seen = key[None, :] <= newest[:, None]
        if window is not None:
            is_seen &= key[None, :] > position[:, None] - window
        scores = tl.where(is_seen, scores * scale if cap is None else capped(scores * scale, cap), float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        level = higher if window is None else tl.where(higher > float("-inf"), higher, 0.0)  # it may have seen none yet
        fade, weights = tl.exp2(top - level), tl.exp2(scores - level[:, None])
        top, mass = higher, mass * fade + tl.sum(weights, 1)
        v = values + (block * value_strides[0] + offset * value_strides[2])[:, None] + dim[None, :] * value_strides[3]
        v = tl.load(v, (is_held & (key < end))[:, None] & (dim[None, :] < VALUE_DIM), 0.0)
        if scales is not None:  # scaled weights are too small for float16
            weights *= tl.load(key_scales + BLOCK_SIZE, is_held & (key < end), 0.0)[None, :]
            v = v.to(tl.float32).to(tl.float32 if q.dtype == tl.float32 else tl.bfloat16)
        rounded = weights.to(v.dtype)
        total = dot(rounded, v, total * fade[:, None])
        if v.dtype != tl.float32:  # the op rounds only once, so what rounding took from the weights is added too
            for _ in tl.static_range(1 if v.dtype == q.dtype else 2):
                weights -= rounded.to(tl.float32)
                rounded = weights.to(v.dtype)
                total = dot(rounded, v, total)
    return total, top, mass


@triton.jit
def _with_sink(mass: tl.tensor, top: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head).to(tl.float32) * 1.4426950408889634 - top)
    return mass


@triton.jit
def _oldest(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    oldest = position * 0
    if window is not None:
        oldest = tl.maximum(position - window + 1, 0)
    return oldest


@triton.jit(do_not_specialize=["tokens", "rows", "width", "blocks"])
def _by_tiles(
    out: tl.tensor, q: tl.tensor, q_strides: tl.tuple,
    keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple, scales: tl.tensor,
    tables: tl.tensor, starts: tl.tensor, seq_lens: tl.tensor, scale: tl.tensor, window: tl.tensor, cap: tl.tensor,
    sinks: tl.tensor, ahead: tl.tensor, tokens: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr, TAIL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head = tl.num_programs(0) - 1 - program(0), program(1)  # late tiles have the most keys, so they go first
    row = row_of(tile, starts, rows, GROUP, QUERIES)
    first, length = tl.load(starts + row), tl.load(seq_lens + row)
    count = tl.load(starts + row + 1) - first
    tile -= first * GROUP // QUERIES + row
    if (tile >= 0) & (tile * QUERIES < count * GROUP):
        query, dim = run_of(tile, QUERIES), run_of(0, DIMS)[None, :]
        token, head = (first + query // GROUP)[:, None], (kv_head * GROUP + query % GROUP)[:, None]
        is_real = (token >= 0) & (token < tl.minimum(first + count, tokens))
        position = length - count + tl.minimum(query // GROUP, count - 1)
        position = tl.minimum(tl.maximum(position, 0), width * BLOCK_SIZE - 1).to(tl.int32)
        newest = position
        if ahead is not None:
            own = first + query // GROUP
            further = tl.maximum(tl.load(ahead + own, (own >= 0) & (own < tl.minimum(first + count, tokens)), 0), 0)
            newest = tl.minimum(position + further, tl.minimum(length, width * BLOCK_SIZE) - 1).to(tl.int32)
        total, top, mass = _attend(
            q + token * q_strides[0] + head * q_strides[1], q_strides[2], is_real, position, newest, window, cap,
            _oldest(tl.min(position), window), tl.max(newest) + 1, tables + row * width, blocks,
            keys, key_strides, values, value_strides, scales, kv_head, HEADS // GROUP,
            scale, HEAD_DIM, VALUE_DIM, BLOCK_SIZE, KEYS, DIMS, TAIL,
        )  # fmt: skip
        mass = _with_sink(mass, top, sinks, kv_head * GROUP + query % GROUP)
        tl.store(out + (token * HEADS + head) * VALUE_DIM + dim, total / mass[:, None], is_real & (dim < VALUE_DIM))


@triton.jit
def _visible(token: tl.tensor, starts: tl.tensor, seq_lens: tl.tensor, rows: tl.tensor, room: tl.tensor) -> tl.tuple:
    """A token's row, and how many keys it sees. A padding token sees none."""
    row = row_of(token, starts, rows, 1, None)
    to_end = tl.load(starts + row + 1) - token
    count = tl.where(to_end > 0, tl.load(seq_lens + row) - to_end + 1, 0)
    return row, tl.minimum(tl.maximum(count, 0), room).to(tl.int32)


@triton.jit
def _spans(visible: tl.tensor, window: tl.tensor, SPAN: tl.constexpr, MOST: tl.constexpr) -> tl.tuple:
    """Where a token's first span begins, and the keys in each. They follow from its own context alone."""
    begin = _oldest(visible - 1, window) // SPAN * SPAN
    return begin.to(tl.int32), (tl.maximum(tl.cdiv(visible - begin, SPAN * MOST), 1) * SPAN).to(tl.int32)


@triton.jit(do_not_specialize=["rows", "width", "blocks"])
def _by_spans(
    totals: tl.tensor, tops: tl.tensor, masses: tl.tensor, q: tl.tensor, q_strides: tl.tuple,
    keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple, scales: tl.tensor,
    tables: tl.tensor, starts: tl.tensor, seq_lens: tl.tensor, scale: tl.tensor, window: tl.tensor, cap: tl.tensor,
    rows: tl.tensor, width: tl.tensor, blocks: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr, TAIL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SPAN: tl.constexpr, MOST: tl.constexpr,
) -> None:  # fmt: skip
    token, kv_head, span = program(0), program(1) // tl.cdiv(GROUP, QUERIES), tl.program_id(2)
    row, visible = _visible(token, starts, seq_lens, rows, width * BLOCK_SIZE)
    begin, size = _spans(visible, window, SPAN, MOST)
    begin += span * size
    if begin < visible:
        query, dim = run_of(program(1) % tl.cdiv(GROUP, QUERIES), QUERIES), run_of(0, DIMS)[None, :]
        head, is_real = kv_head * GROUP + query, (query < GROUP)[:, None]
        position = tl.zeros((QUERIES,), tl.int32) + visible - 1
        total, top, mass = _attend(
            q + token * q_strides[0] + head[:, None] * q_strides[1], q_strides[2], is_real, position, position, window,
            cap, begin, tl.minimum(begin + size, visible), tables + row * width, blocks,
            keys, key_strides, values, value_strides, scales, kv_head, HEADS // GROUP,
            scale, HEAD_DIM, VALUE_DIM, BLOCK_SIZE, KEYS, DIMS, TAIL,
        )  # fmt: skip
        place = (token * HEADS + head) * tl.num_programs(2) + span
        tl.store(totals + place[:, None] * VALUE_DIM + dim, total, is_real & (dim < VALUE_DIM))
        tl.store(tops + place, top, query < GROUP)
        tl.store(masses + place, mass, query < GROUP)


@triton.jit(do_not_specialize=["rows", "room", "spans"])
def _merge(
    out: tl.tensor, totals: tl.tensor, tops: tl.tensor, masses: tl.tensor, starts: tl.tensor, seq_lens: tl.tensor,
    window: tl.tensor, sinks: tl.tensor, rows: tl.tensor, room: tl.tensor, spans: tl.tensor,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, SPAN: tl.constexpr, MOST: tl.constexpr, MERGED: tl.constexpr,
) -> None:  # fmt: skip
    query, dim = program(0) * tl.num_programs(1) + program(1), run_of(0, DIMS)
    _, visible = _visible(program(0), starts, seq_lens, rows, room)
    begin, size = _spans(visible, window, SPAN, MOST)
    used = tl.cdiv(visible - begin, size)
    total, top, mass = tl.zeros((DIMS,), tl.float32), tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for run in range(tl.cdiv(used, MERGED)):
        span = run_of(run, MERGED)
        place, is_used = query * spans + span, span < used
        span_tops = tl.load(tops + place, is_used, float("-inf"))
        higher = tl.maximum(top, tl.max(span_tops))
        fade, shares = tl.exp2(top - higher), tl.exp2(span_tops - higher)
        parts = tl.load(
            totals + place[:, None] * HEAD_DIM + dim[None, :], is_used[:, None] & (dim < HEAD_DIM)[None, :], 0.0
        )
        total = total * fade + tl.sum(parts * shares[:, None], 0)
        top, mass = higher, mass * fade + tl.sum(tl.load(masses + place, is_used, 0.0) * shares)
    mass = _with_sink(mass, top, sinks, program(1))
    tl.store(out + query * HEAD_DIM + dim, total / tl.where(used > 0, mass, 1.0), dim < HEAD_DIM)


def variant(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int,
    *_: object,
) -> tuple[bool, bool, bool]:
    """Whether the call goes by spans, has a window, and has keys that need a tail tile."""
    return _goes_by_spans(q, key_cache, block_tables), bool(window), q.shape[2] > _dims(value_cache.shape[3])


def _goes_by_spans(q: Tensor, key_cache: Tensor, block_tables: Tensor) -> bool:
    """Spans round differently from tiles, so `invariant=True` never uses them."""
    is_decode = len(q) <= len(block_tables) and len(q) * key_cache.shape[1] <= _FULL_GPU
    return is_decode and not is_invariant()


def paged_attention(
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
) -> Tensor:
    (tokens, heads, head_dim), (rows, width) = q.shape, block_tables.shape
    blocks, kv_heads, block_size, value_dim = value_cache.shape
    if 0 in (tokens, heads, width):
        return q.new_zeros(tokens, heads * value_dim)
    group, dims = heads // kv_heads, _dims(value_dim)
    tail = _dims(head_dim - dims) if head_dim > dims else 0
    starts, seq_lens = query_starts.contiguous(), seq_lens.contiguous()
    sinks, ahead, scales = contiguous(sinks), contiguous(ahead), contiguous(cache_scales)
    inputs = (
        q, q.stride(), key_cache, key_cache.stride(), value_cache, value_cache.stride(), scales,
        block_tables.contiguous(), starts, seq_lens, scale * math.log2(math.e), window or None,
        cap and cap * math.log2(math.e),
    )  # fmt: skip
    sizes = heads, group, head_dim, value_dim, block_size, dims, tail
    options = {"num_stages": 2 if dims <= 256 else 1, "maxnreg": 255}  # left to itself, the assembler may spill
    if ahead is not None or not _goes_by_spans(q, key_cache, block_tables):
        queries, keys, warps = _tile(dims, q)
        out = q.new_zeros(tokens, heads * value_dim)  # no tile covers the padding tokens
        _by_tiles[tokens * group // queries + rows, kv_heads](
            out, *inputs, sinks, ahead, tokens, rows, width, blocks, *sizes, queries, keys, num_warps=warps, **options
        )
        return out
    out, spans = q.new_empty(tokens, heads * value_dim), min(cdiv(width * block_size, _SPAN), _MAX_SPANS)
    totals = q.new_empty(tokens, heads, spans, value_dim, dtype=torch.float32)
    partials = totals, totals.new_empty(tokens, heads, spans), totals.new_empty(tokens, heads, spans)
    keys = 16 if q.itemsize == 4 or dims > 256 else 64 if dims <= 128 else 32
    _by_spans[tokens, kv_heads * cdiv(group, _GROUPED), spans](
        *partials, *inputs, rows, width, blocks, *sizes, _GROUPED, keys, _SPAN, _MAX_SPANS,
        num_warps=4 if dims <= 256 else 8, **options,
    )  # fmt: skip
    _merge[tokens, heads](
        out, *partials, starts, seq_lens, window or None, sinks, rows, width * block_size, spans,
        value_dim, dims, _SPAN, _MAX_SPANS, _MERGED,
    )  # fmt: skip
    return out


def _dims(size: int) -> int:
    return next_power_of_2(max(16, size))


def _tile(dims: int, q: Tensor) -> tuple[int, int, int]:
    """Queries, keys and warps: large, yet spilling no register, except for float32 heads wider than 128."""
    if q.itemsize == 4 or dims > 256:
        return 16, 16, 4 if dims <= 128 else 8
    major = torch.cuda.get_device_capability(q.device)[0]  # Hopper's products read from shared memory
    if dims > 128 or major >= 12:
        return 32, 32, 8
    return (128, 64, 8) if major == 9 or dims <= 64 else (64, 32, 8)

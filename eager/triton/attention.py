"""Flash attention over the paged cache. A query is one head of one token. A KV head's queries go together.

Prefill gives each program a tile of one row's queries and their whole context. Decode has too few queries to
fill a GPU that way, so each program takes one span of one token's context, and a second kernel merges the spans.
Keys are always taken in tiles at absolute positions, so within either kernel a query's bits do not depend on the batch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import ceil_div, next_power_of_2
from graphswitch.ops.runtime.scope import is_invariant

from .tiles import contiguous, dot, find_row, program_id, softcap, tile_range

_SPAN = 128  # a span's keys are a multiple of this
_MAX_SPANS = 32
_MERGED = 16  # spans that the merge takes at a time
_DECODE_HEADS = 16  # query heads in a decode program
_FULL_GPU = 1024  # programs, past which splitting the context gains nothing


@triton.jit
def _attend(
    queries: tl.tensor, q_step: tl.tensor, is_real: tl.tensor, position: tl.tensor, last_seen: tl.tensor,
    window: tl.tensor, cap: tl.tensor,
    begin: tl.tensor, end: tl.tensor, table: tl.tensor, blocks: tl.tensor,
    keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple,
    scales: tl.tensor, kv_head: tl.tensor, kv_heads: tl.constexpr, scale: tl.tensor,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr, DIMS: tl.constexpr, TAIL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Online softmax, in base 2, of queries [queries, 1] over the keys [begin, end).

    Returns the weighted sum of the values, the maximum score and the sum of the weights.

    A latent key is a little wider than its value, so the dims past DIMS are a second, narrow tile of TAIL.
    8-bit codes enter the matmuls as they are, and their `scales` go into the scores and the weights.
    """
    dim = tile_range(0, DIMS)
    keys, values = keys + kv_head * key_strides[1], values + kv_head * value_strides[1]
    q = tl.load(queries + dim[None, :] * q_step, is_real & (dim[None, :] < HEAD_DIM), 0.0)
    if TAIL > 0:
        extra = DIMS + tile_range(0, TAIL)
        q_tail = tl.load(queries + extra[None, :] * q_step, is_real & (extra[None, :] < HEAD_DIM), 0.0)
    acc = tl.zeros(q.shape, tl.float32)
    max_score = tl.full((q.shape[0],), float("-inf"), tl.float32)
    exp_sum = tl.zeros((q.shape[0],), tl.float32)
    for step in range(begin // KEYS, tl.cdiv(end, KEYS)):
        key = step * KEYS + tl.arange(0, KEYS)
        # Keys are masked by whole blocks, which keeps their loads vectors; a stale one spoils only its own score.
        block = tl.load(table + key // BLOCK_SIZE, key // BLOCK_SIZE * BLOCK_SIZE < end, -1)
        is_valid, offset = (block >= 0) & (block < blocks), (key % BLOCK_SIZE).to(tl.int64)
        slots = keys + (block * key_strides[0] + offset * key_strides[3])[None, :]
        k = tl.load(slots + dim[:, None] * key_strides[2], is_valid[None, :] & (dim[:, None] < HEAD_DIM), 0.0)
        if scales is not None:
            k = k.to(tl.float32).to(q.dtype)
        scores = dot(q, k, tl.zeros((q.shape[0], KEYS), tl.float32))
        if scales is not None:
            key_scales = scales + (block * kv_heads + kv_head) * (2 * BLOCK_SIZE) + offset
            scores *= tl.load(key_scales, is_valid, 0.0)[None, :]
        if TAIL > 0:
            k_tail = slots + extra[:, None] * key_strides[2]
            scores = dot(q_tail, tl.load(k_tail, is_valid[None, :] & (extra[:, None] < HEAD_DIM), 0.0), scores)
        is_seen = key[None, :] <= last_seen[:, None]
        if window is not None:
            is_seen &= key[None, :] > position[:, None] - window
        scores = tl.where(is_seen, scores * scale if cap is None else softcap(scores * scale, cap), float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        # With a window, a query may have seen no key yet.
        shift = new_max if window is None else tl.where(new_max > float("-inf"), new_max, 0.0)
        rescale, weights = tl.exp2(max_score - shift), tl.exp2(scores - shift[:, None])
        max_score = new_max
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        v = values + (block * value_strides[0] + offset * value_strides[2])[:, None] + dim[None, :] * value_strides[3]
        v = tl.load(v, (is_valid & (key < end))[:, None] & (dim[None, :] < VALUE_DIM), 0.0)
        if scales is not None:  # scaled weights are too small for float16
            weights *= tl.load(key_scales + BLOCK_SIZE, is_valid & (key < end), 0.0)[None, :]
            v = v.to(tl.float32).to(tl.float32 if q.dtype == tl.float32 else tl.bfloat16)
        rounded = weights.to(v.dtype)
        acc = dot(rounded, v, acc * rescale[:, None])
        if v.dtype != tl.float32:  # the op rounds only once, so what rounding took from the weights is added too
            for _ in tl.static_range(1 if v.dtype == q.dtype else 2):
                weights -= rounded.to(tl.float32)
                rounded = weights.to(v.dtype)
                acc = dot(rounded, v, acc)
    return acc, max_score, exp_sum


@triton.jit
def _with_sink(exp_sum: tl.tensor, max_score: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    if sinks is not None:
        exp_sum += tl.exp2(tl.load(sinks + head).to(tl.float32) * 1.4426950408889634 - max_score)
    return exp_sum


@triton.jit
def _first_seen(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    first_seen = position * 0
    if window is not None:
        first_seen = tl.maximum(position - window + 1, 0)
    return first_seen


@Launchable
@triton.jit(do_not_specialize=["tokens", "rows", "width", "blocks"])
def _by_tiles(
    out: tl.tensor, q: tl.tensor, q_strides: tl.tuple,
    keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple, scales: tl.tensor,
    tables: tl.tensor, starts: tl.tensor, seq_lens: tl.tensor, scale: tl.tensor, window: tl.tensor, cap: tl.tensor,
    sinks: tl.tensor, ahead: tl.tensor, tokens: tl.tensor, rows: tl.tensor, width: tl.tensor, blocks: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr, TAIL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    # Late tiles have the most keys, so they go first.
    tile, kv_head = tl.num_programs(0) - 1 - program_id(0), program_id(1)
    row = find_row(tile, starts, rows, GROUP, QUERIES)
    first, length = tl.load(starts + row), tl.load(seq_lens + row)
    count = tl.load(starts + row + 1) - first
    tile -= first * GROUP // QUERIES + row
    if (tile >= 0) & (tile * QUERIES < count * GROUP):
        query, dim = tile_range(tile, QUERIES), tile_range(0, DIMS)[None, :]
        token, head = (first + query // GROUP)[:, None], (kv_head * GROUP + query % GROUP)[:, None]
        is_real = (token >= 0) & (token < tl.minimum(first + count, tokens))
        position = length - count + tl.minimum(query // GROUP, count - 1)
        position = tl.minimum(tl.maximum(position, 0), width * BLOCK_SIZE - 1).to(tl.int32)
        last_seen = position
        if ahead is not None:
            packed = first + query // GROUP
            is_in_row = (packed >= 0) & (packed < tl.minimum(first + count, tokens))
            lookahead = tl.maximum(tl.load(ahead + packed, is_in_row, 0), 0)
            last_seen = tl.minimum(position + lookahead, tl.minimum(length, width * BLOCK_SIZE) - 1).to(tl.int32)
        acc, max_score, exp_sum = _attend(
            q + token * q_strides[0] + head * q_strides[1], q_strides[2], is_real, position, last_seen, window, cap,
            _first_seen(tl.min(position), window), tl.max(last_seen) + 1, tables + row * width, blocks,
            keys, key_strides, values, value_strides, scales, kv_head, HEADS // GROUP,
            scale, HEAD_DIM, VALUE_DIM, BLOCK_SIZE, KEYS, DIMS, TAIL,
        )  # fmt: skip
        exp_sum = _with_sink(exp_sum, max_score, sinks, kv_head * GROUP + query % GROUP)
        tl.store(out + (token * HEADS + head) * VALUE_DIM + dim, acc / exp_sum[:, None], is_real & (dim < VALUE_DIM))


@triton.jit
def _visible(
    token: tl.tensor, starts: tl.tensor, seq_lens: tl.tensor, rows: tl.tensor, capacity: tl.tensor
) -> tl.tuple:
    """A token's row, and how many keys it sees. A padding token sees none."""
    row = find_row(token, starts, rows, 1, None)
    to_end = tl.load(starts + row + 1) - token
    count = tl.where(to_end > 0, tl.load(seq_lens + row) - to_end + 1, 0)
    return row, tl.minimum(tl.maximum(count, 0), capacity).to(tl.int32)


@triton.jit
def _spans(visible: tl.tensor, window: tl.tensor, SPAN: tl.constexpr, MAX_SPANS: tl.constexpr) -> tl.tuple:
    """Where a token's first span begins, and the keys in each. Both follow from the token's own context alone."""
    begin = _first_seen(visible - 1, window) // SPAN * SPAN
    return begin.to(tl.int32), (tl.maximum(tl.cdiv(visible - begin, SPAN * MAX_SPANS), 1) * SPAN).to(tl.int32)


@Launchable
@triton.jit(do_not_specialize=["rows", "width", "blocks"])
def _by_spans(
    accs: tl.tensor, max_scores: tl.tensor, exp_sums: tl.tensor, q: tl.tensor, q_strides: tl.tuple,
    keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple, scales: tl.tensor,
    tables: tl.tensor, starts: tl.tensor, seq_lens: tl.tensor, scale: tl.tensor, window: tl.tensor, cap: tl.tensor,
    rows: tl.tensor, width: tl.tensor, blocks: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr, TAIL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SPAN: tl.constexpr, MAX_SPANS: tl.constexpr,
) -> None:  # fmt: skip
    token, kv_head, span = program_id(0), program_id(1) // tl.cdiv(GROUP, QUERIES), tl.program_id(2)
    row, visible = _visible(token, starts, seq_lens, rows, width * BLOCK_SIZE)
    begin, size = _spans(visible, window, SPAN, MAX_SPANS)
    begin += span * size
    if begin < visible:
        query, dim = tile_range(program_id(1) % tl.cdiv(GROUP, QUERIES), QUERIES), tile_range(0, DIMS)[None, :]
        head, is_real = kv_head * GROUP + query, (query < GROUP)[:, None]
        position = tl.zeros((QUERIES,), tl.int32) + visible - 1
        acc, max_score, exp_sum = _attend(
            q + token * q_strides[0] + head[:, None] * q_strides[1], q_strides[2], is_real, position, position, window,
            cap, begin, tl.minimum(begin + size, visible), tables + row * width, blocks,
            keys, key_strides, values, value_strides, scales, kv_head, HEADS // GROUP,
            scale, HEAD_DIM, VALUE_DIM, BLOCK_SIZE, KEYS, DIMS, TAIL,
        )  # fmt: skip
        index = (token * HEADS + head) * tl.num_programs(2) + span
        tl.store(accs + index[:, None] * VALUE_DIM + dim, acc, is_real & (dim < VALUE_DIM))
        tl.store(max_scores + index, max_score, query < GROUP)
        tl.store(exp_sums + index, exp_sum, query < GROUP)


@Launchable
@triton.jit(do_not_specialize=["rows", "capacity", "spans"])
def _merge(
    out: tl.tensor, accs: tl.tensor, max_scores: tl.tensor, exp_sums: tl.tensor, starts: tl.tensor, seq_lens: tl.tensor,
    window: tl.tensor, sinks: tl.tensor, rows: tl.tensor, capacity: tl.tensor, spans: tl.tensor,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, SPAN: tl.constexpr, MAX_SPANS: tl.constexpr, MERGED: tl.constexpr,
) -> None:  # fmt: skip
    query, dim = program_id(0) * tl.num_programs(1) + program_id(1), tile_range(0, DIMS)
    _, visible = _visible(program_id(0), starts, seq_lens, rows, capacity)
    begin, size = _spans(visible, window, SPAN, MAX_SPANS)
    used = tl.cdiv(visible - begin, size)
    acc = tl.zeros((DIMS,), tl.float32)
    max_score = tl.full((), float("-inf"), tl.float32)
    exp_sum = tl.zeros((), tl.float32)
    for step in range(tl.cdiv(used, MERGED)):
        span = tile_range(step, MERGED)
        index, is_used = query * spans + span, span < used
        span_maxima = tl.load(max_scores + index, is_used, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(span_maxima))
        rescale, span_weights = tl.exp2(max_score - new_max), tl.exp2(span_maxima - new_max)
        parts = tl.load(
            accs + index[:, None] * HEAD_DIM + dim[None, :], is_used[:, None] & (dim < HEAD_DIM)[None, :], 0.0
        )
        acc = acc * rescale + tl.sum(parts * span_weights[:, None], 0)
        max_score = new_max
        exp_sum = exp_sum * rescale + tl.sum(tl.load(exp_sums + index, is_used, 0.0) * span_weights)
    exp_sum = _with_sink(exp_sum, max_score, sinks, program_id(1))
    tl.store(out + query * HEAD_DIM + dim, acc / tl.where(used > 0, exp_sum, 1.0), dim < HEAD_DIM)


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
    return _goes_by_spans(q, key_cache, block_tables), bool(window), q.shape[2] > _padded_dims(value_cache.shape[3])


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
    group, dims = heads // kv_heads, _padded_dims(value_dim)
    tail = _padded_dims(head_dim - dims) if head_dim > dims else 0
    starts, seq_lens = query_starts.contiguous(), seq_lens.contiguous()
    sinks, ahead, scales = contiguous(sinks), contiguous(ahead), contiguous(cache_scales)
    inputs = (
        q, q.stride(), key_cache, key_cache.stride(), value_cache, value_cache.stride(), scales,
        block_tables.contiguous(), starts, seq_lens, scale * math.log2(math.e), window or None,
        cap and cap * math.log2(math.e),
    )  # fmt: skip
    # Both kernels take the inputs above, and these constants from HEADS to TAIL.
    sizes = heads, group, head_dim, value_dim, block_size, dims, tail
    options = {"num_stages": 2 if dims <= 256 else 1, "maxnreg": 255}  # left to itself, the assembler may spill
    if ahead is not None or not _goes_by_spans(q, key_cache, block_tables):
        queries, keys, warps = _prefill_tile(dims, q)
        out = q.new_zeros(tokens, heads * value_dim)  # no tile covers the padding tokens
        _by_tiles[tokens * group // queries + rows, kv_heads](
            out, *inputs, sinks, ahead, tokens, rows, width, blocks, *sizes, queries, keys, num_warps=warps, **options
        )
        return out
    out = q.new_empty(tokens, heads * value_dim)
    spans = min(ceil_div(width * block_size, _SPAN), _MAX_SPANS)
    accs = q.new_empty(tokens, heads, spans, value_dim, dtype=torch.float32)
    partials = accs, accs.new_empty(tokens, heads, spans), accs.new_empty(tokens, heads, spans)
    _by_spans[tokens, kv_heads * ceil_div(group, _DECODE_HEADS), spans](
        *partials, *inputs, rows, width, blocks, *sizes, _DECODE_HEADS, _decode_keys(dims, q), _SPAN, _MAX_SPANS,
        num_warps=4 if dims <= 256 else 8, **options,
    )  # fmt: skip
    _merge[tokens, heads](
        out, *partials, starts, seq_lens, window or None, sinks, rows, width * block_size, spans,
        value_dim, dims, _SPAN, _MAX_SPANS, _MERGED,
    )  # fmt: skip
    return out


def _padded_dims(size: int) -> int:
    """A tile's width for so many dims. Tensor cores need at least 16."""
    return next_power_of_2(max(16, size))


def _decode_keys(dims: int, q: Tensor) -> int:
    """The keys in a tile of `_by_spans`."""
    if q.itemsize == 4 or dims > 256:
        return 16
    return 64 if dims <= 128 else 32


def _prefill_tile(dims: int, q: Tensor) -> tuple[int, int, int]:
    """The queries, keys and warps of `_by_tiles`. No register spills, except for float32 heads wider than 128."""
    if q.itemsize == 4 or dims > 256:
        return 16, 16, 4 if dims <= 128 else 8
    major = torch.cuda.get_device_capability(q.device)[0]  # Hopper's matmuls read from shared memory
    if dims > 128 or major >= 12:
        return 32, 32, 8
    return (128, 64, 8) if major == 9 or dims <= 64 else (64, 32, 8)

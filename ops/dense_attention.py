"""Attention with no cache: over keys and values as a model's own code holds them, or as an encoder packs them."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.registry import op

_SHAPES = {
    "q": "T[rows, heads, queries, head_dim]",
    "keys": "T[rows, kv_heads, length, head_dim]",
    "values": "T[rows, kv_heads, length, value_dim]",
}


@op(shapes=_SHAPES)
def dense_attention(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """torch's `scaled_dot_product_attention`, with grouped queries: [rows, heads, queries, value_dim].

    A mask is [rows, heads, queries, length]: true where a query may see a key, or else added to the scores. With
    `causal`, query i sees the keys up to i. A query that sees none gets zeros. Works in float32; rounds once.
    """
    group = q.shape[1] // keys.shape[1]
    scores = q.float() @ keys.float().repeat_interleave(group, 1).mT * scale
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.float()
    if causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    weights = scores.softmax(-1).where((scores != -torch.inf).any(-1, keepdim=True), 0)
    return (weights @ values.float().repeat_interleave(group, 1)).to(q.dtype)


@op(shapes=_SHAPES)
def attention_by_token(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """`dense_attention` as [rows, queries, heads, value_dim], which is what an output projection reads."""
    return dense_attention.definition(q, keys, values, scale, mask, causal).transpose(1, 2).contiguous()


attention_by_token.fuses = (dense_attention,)
dense_attention.terms = attention_by_token.terms = lambda arguments: int(sum(arguments["keys"].shape[2:]))


@attention_by_token.check
@dense_attention.check
def _check(q: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None, causal: bool) -> None:
    if 0 in (q.shape[1], q.shape[3], keys.shape[1], values.shape[3]) or q.shape[1] % keys.shape[1]:
        raise ValueError(f"q's {q.shape[1]} heads must be a multiple of the keys' {keys.shape[1]}, and not empty")
    shape = [*q.shape[:3], keys.shape[2]]
    if mask is not None and (list(mask.shape) != shape or not (mask.is_floating_point() or mask.dtype == torch.bool)):
        raise ValueError(f"mask must be booleans or floats of shape {shape}; expand it")


@attention_by_token.inputs
@dense_attention.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    rows, kv_heads, group = draw.size(1, 2), draw.size(1, 2), draw.choice([1, 2, 3])
    queries, length = draw.size(0, draw.choice([2, 9, 140])), draw.size(0, draw.choice([9, 300]))
    head_dim, value_dim = draw.choice([6, 16, 40, 64, 128]), draw.choice([5, 16, 64, 80])
    shape = rows, kv_heads * group, queries, length
    noise = draw.floats(*(draw.choice([1, size]) for size in shape[:3]), length)
    seen = (noise > -1) & (torch.arange(length) >= draw.size(0, length))
    mask = draw.choice([None, seen, noise.where(seen, -torch.inf), noise.float()])
    return {
        "q": draw.floats(*shape[:3], head_dim),
        "keys": draw.floats(rows, kv_heads, length, head_dim),
        "values": draw.floats(rows, kv_heads, length, value_dim),
        "scale": head_dim**-0.5 * draw.choice([1, 2]),
        "mask": None if mask is None else draw.place(mask).expand(shape),
        "causal": draw.flag(),
    }


@op(
    shapes={
        "q": "T[queries, heads, head_dim]",
        "keys": "T[tokens, heads, head_dim]",
        "values": "T[tokens, heads, head_dim]",
        "query_starts": "int64[bounds]",
        "spans": "int64[rows, 3]",
        "bias": "float32[heads, offsets]",
    }
)
def packed_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    query_starts: Tensor,
    spans: Tensor,
    scale: float,
    bias: Tensor | None = None,
) -> Tensor:
    """Attention both ways within each row of packed tokens: [queries, heads * head_dim].

    A row's span is its first key, the end of its keys, and the place among the keys' tokens of its first query. `bias`
    is added to a score by the key's place less the query's, and its middle column is for 0. Works in float32; rounds
    once.
    """
    out = torch.empty_like(q)
    for (first, last), (begin, end, place) in zip(pairwise(query_starts.tolist()), spans.tolist(), strict=True):
        mask = None
        if bias is not None:
            offsets = torch.arange(begin, end) - torch.arange(place, place + last - first)[:, None]
            mask = bias[None, :, offsets + bias.shape[1] // 2]
        row_q, k, v = (each.transpose(0, 1)[None] for each in (q[first:last], keys[begin:end], values[begin:end]))
        out[first:last] = dense_attention.definition(row_q, k, v, scale, mask)[0].transpose(0, 1)
    return out.flatten(1)


packed_attention.terms = lambda arguments: int(sum(arguments["keys"].shape[::2]))


@packed_attention.check
def _check_packed(
    q: Tensor, keys: Tensor, values: Tensor, query_starts: Tensor, spans: Tensor, scale: float, bias: Tensor | None
) -> None:
    starts = query_starts.tolist()
    if 0 in q.shape[1:] or len(starts) != len(spans) + 1 or (bias is not None and not bias.shape[1] % 2):
        raise ValueError("q needs a head, query_starts one entry more than spans, and bias a middle column")
    if starts != sorted(starts) or (starts[0], starts[-1]) != (0, len(q)):
        raise IndexError(f"query_starts must rise from 0 to {len(q)}")
    for (first, last), (begin, end, place) in zip(pairwise(starts), spans.tolist(), strict=True):
        if not 0 <= begin <= end <= len(keys):
            raise IndexError(f"spans holds {begin} to {end}, but there are {len(keys)} keys")
        furthest = max(end - 1 - place, place + last - first - 1 - begin)
        if bias is not None and first < last and begin < end and furthest > bias.shape[1] // 2:
            raise IndexError(f"spans has a key {furthest} places from a query, which is past the end of bias")


@packed_attention.inputs
def _packed_inputs(draw: Draw) -> dict[str, Any]:
    heads, head_dim = draw.size(1, 3), draw.choice([6, 32, 64])
    lengths = [draw.size(1, draw.choice([9, 40, 300])) for _ in range(draw.size(0, 3))]
    counts, spans = [], []
    for start, end in pairwise(accumulate(lengths, initial=0)):
        begin, place = draw.size(start, end), draw.size(start, end - 1)
        counts.append(draw.size(0, end - place))
        spans.append([begin, draw.size(begin, end), place])
    bias = draw.floats(heads, 2 * max(lengths, default=0) + 1, dtype=torch.float32)
    return {
        "q": draw.floats(sum(counts), heads, head_dim),
        "keys": draw.floats(sum(lengths), heads, head_dim),
        "values": draw.floats(sum(lengths), heads, head_dim),
        "query_starts": draw.place(torch.tensor([0, *accumulate(counts)])),
        "spans": draw.place(torch.tensor(spans, dtype=torch.int64).view(-1, 3)),
        "scale": head_dim**-0.5,
        "bias": draw.choice([None, bias, bias.where(bias > -1, -torch.inf)]),
    }

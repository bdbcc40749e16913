"""Attention over keys and values as a model's own code holds them."""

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


dense_attention.terms = lambda arguments: int(sum(arguments["keys"].shape[2:]))


@dense_attention.check
def _check(q: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None, causal: bool) -> None:
    if 0 in (q.shape[1], q.shape[3], keys.shape[1], values.shape[3]) or q.shape[1] % keys.shape[1]:
        raise ValueError(f"q's {q.shape[1]} heads must be a multiple of the keys' {keys.shape[1]}, and not empty")
    shape = [*q.shape[:3], keys.shape[2]]
    if mask is not None and (list(mask.shape) != shape or not (mask.is_floating_point() or mask.dtype == torch.bool)):
        raise ValueError(f"mask must be booleans or floats of shape {shape}; expand it")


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

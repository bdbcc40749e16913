"""A paged cache of 8-bit keys and values, in which each head of each token has a scale."""

from typing import Any

import torch
from torch import Tensor

from .attention import ATTENTION_SHAPES, attention_terms, check_attention, draw_attention, paged_attention
from .rope import check_cache, store
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range

CODED_SHAPES = {
    "key_cache": "int8[blocks, kv_heads, head_dim, block_size]",
    "value_cache": "int8[blocks, kv_heads, block_size, head_dim]",
    "scales": "float32[blocks, kv_heads, 2, block_size]",  # the keys', then the values'
}


def rounded_heads(heads: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, from -127 to 127, and the scales [..., 1]. A head that is not finite has a scale that is not."""
    largest = heads.float().abs().amax(-1, keepdim=True).clamp(min=1e-30)
    scales = largest / torch.full_like(largest, 127)
    return (heads.float() / scales).round().nan_to_num(0).to(torch.int8), scales


@op(
    shapes={
        "keys": "T[tokens, kv_heads, head_dim]",
        "values": "T[tokens, kv_heads, head_dim]",
        "slot_mapping": "int64[tokens]",
        **CODED_SHAPES,
    },
    mutates=list(CODED_SHAPES),
    exact=True,
)
def quantised_cache_write(
    keys: Tensor, values: Tensor, slot_mapping: Tensor, key_cache: Tensor, value_cache: Tensor, scales: Tensor
) -> None:
    """Round each head to 8 bits, by its largest element, into its slot. Slots are distinct, and -1 stores nothing."""
    (key_codes, key_scales), (value_codes, value_scales) = rounded_heads(keys), rounded_heads(values)
    store(key_cache.permute(0, 3, 1, 2), slot_mapping, key_codes)
    store(value_cache.permute(0, 2, 1, 3), slot_mapping, value_codes)
    store(scales.permute(0, 3, 1, 2), slot_mapping, torch.cat([key_scales, value_scales], dim=2))


@op(shapes=ATTENTION_SHAPES | CODED_SHAPES)
def quantised_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scales: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
) -> Tensor:
    """As `paged_attention`, on each code times its scale. The queries are not rounded."""
    keys, values = scaled_cache(key_cache, value_cache, scales)
    return paged_attention.definition(q, keys, values, block_tables, query_starts, seq_lens, scale, window)


def scaled_cache(key_cache: Tensor, value_cache: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return key_cache * scales[:, :, 0, None, :], value_cache * scales[:, :, 1, :, None]


@quantised_cache_write.check
def _check_write(keys: Tensor, values: Tensor, slots: Tensor, key_cache: Tensor, *_: Any) -> None:
    check_cache(key_cache)
    check_range("slot_mapping", slots, -1, key_cache.shape[0] * key_cache.shape[3])


@quantised_attention.check
def _check_attention(q: Tensor, key_cache: Tensor, value_cache: Tensor, scales: Tensor, *rest: Any) -> None:
    check_attention(q, key_cache, value_cache, *rest)


def drawn_cache(draw: Draw, keys: Tensor, values: Tensor) -> dict[str, Tensor]:
    """Where these hold NaN, so do the scales."""
    (key_codes, key_scales), (value_codes, value_scales) = rounded_heads(keys.mT), rounded_heads(values)
    cache = key_codes.mT, value_codes, torch.cat([key_scales, value_scales], dim=3).mT
    return {name: draw.place(part, dense=True) for name, part in zip(CODED_SHAPES, cache, strict=True)}


@quantised_cache_write.inputs
def _write_inputs(draw: Draw) -> dict[str, Any]:
    blocks, kv_heads, block_size = draw.size(1, 4), draw.size(1, 3), draw.choice([1, 4, 5, 32])
    head_dim = draw.choice([2, 6, 40, 64, 80, 256])
    slots = draw.permutation(blocks * block_size)[: draw.size(0, 12)]
    held = draw.floats(blocks, kv_heads, block_size, head_dim)
    return {
        "keys": draw.floats(len(slots), kv_heads, head_dim),
        "values": draw.floats(len(slots), kv_heads, head_dim, scale=draw.choice([1, 0, 300])),
        "slot_mapping": draw.place(slots.masked_fill(draw.integers(len(slots), low=0, end=4) == 0, -1)),
        **drawn_cache(draw, held.mT, held),
    }


@quantised_attention.inputs
def _attention_inputs(draw: Draw) -> dict[str, Any]:
    arguments = draw_attention(draw, is_latent=False)
    return arguments | drawn_cache(draw, arguments["key_cache"], arguments["value_cache"])


quantised_attention.terms = attention_terms

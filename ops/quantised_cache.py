"""A paged cache of 8-bit keys and values, in which each head of each token has a scale."""

from typing import Any

import torch
from torch import Tensor

from .paged_cache import check_cache, draw_slot_mapping, write_heads, write_slots
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range

QUANTISED_CACHE_SHAPES = {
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
        **QUANTISED_CACHE_SHAPES,
    },
    mutates=list(QUANTISED_CACHE_SHAPES),
    exact=True,
)
def quantised_cache_write(
    keys: Tensor, values: Tensor, slot_mapping: Tensor, key_cache: Tensor, value_cache: Tensor, scales: Tensor
) -> None:
    """Round each head to 8 bits, by its largest element, into its slot. Slots are distinct, and -1 stores nothing."""
    key_codes, key_scales = rounded_heads(keys)
    value_codes, value_scales = rounded_heads(values)
    write_heads(key_codes, value_codes, slot_mapping, key_cache, value_cache)
    write_slots(scales.permute(0, 3, 1, 2), slot_mapping, torch.cat([key_scales, value_scales], dim=2))


@quantised_cache_write.check
def _check_write(keys: Tensor, values: Tensor, slots: Tensor, key_cache: Tensor, *_: Any) -> None:
    check_cache(key_cache)
    check_range("slot_mapping", slots, -1, key_cache.shape[0] * key_cache.shape[3])


def draw_quantised_cache(draw: Draw, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The key codes, value codes and scales of a plain cache. Where the plain one holds NaN, so do the scales."""
    key_codes, key_scales = rounded_heads(keys.mT)
    value_codes, value_scales = rounded_heads(values)
    scales = torch.cat([key_scales, value_scales], dim=3).mT
    return draw.place(key_codes.mT, dense=True), draw.place(value_codes, dense=True), draw.place(scales, dense=True)


@quantised_cache_write.inputs
def _write_inputs(draw: Draw) -> dict[str, Any]:
    blocks, kv_heads, block_size = draw.size(1, 4), draw.size(1, 3), draw.choice([1, 4, 5, 32])
    head_dim = draw.choice([2, 6, 40, 64, 80, 256])
    slots = draw_slot_mapping(draw, blocks * block_size)
    held = draw.floats(blocks, kv_heads, block_size, head_dim)
    arguments = {
        "keys": draw.floats(len(slots), kv_heads, head_dim),
        "values": draw.floats(len(slots), kv_heads, head_dim, scale=draw.choice([1, 0, 300])),
        "slot_mapping": slots,
    }
    key_cache, value_cache, scales = draw_quantised_cache(draw, held.mT, held)
    return arguments | {"key_cache": key_cache, "value_cache": value_cache, "scales": scales}

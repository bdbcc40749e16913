"""The paged KV cache's layout, and what the ops that write to it share."""

import torch
from torch import Tensor

from .runtime.draw import Draw

CACHE_SHAPES = {
    "key_cache": "T[blocks, kv_heads, head_dim, block_size]",
    "value_cache": "T[blocks, kv_heads, block_size, head_dim]",
}
"""Keys are transposed within a block, so that both of attention's matmuls read whole vectors."""


def write_slots(cache: Tensor, slots: Tensor, heads: Tensor) -> None:
    """Write heads [tokens, kv_heads, head_dim] into cache [blocks, block_size, kv_heads, head_dim].

    Leaving out the tokens of slot -1 would take a host read. Instead they repeat the write of the highest
    slot or, when no token has one, put back what slot 0 holds.
    """
    # One more token stands for what slot 0 holds now.
    slots = torch.cat([slots, slots.new_zeros(1)])
    heads = torch.cat([heads, cache[:1, 0]])
    index = torch.arange(slots.shape[0], device=slots.device)
    has_slot = (slots >= 0) & (index < slots.shape[0] - 1)
    source = torch.where(has_slot, index, slots.argmax())
    block_size = cache.shape[1]
    cache[slots[source] // block_size, slots[source] % block_size] = heads[source]


def write_heads(keys: Tensor, values: Tensor, slots: Tensor, key_cache: Tensor, value_cache: Tensor) -> None:
    write_slots(key_cache.permute(0, 3, 1, 2), slots, keys)
    write_slots(value_cache.permute(0, 2, 1, 3), slots, values)


def check_cache(cache: Tensor) -> None:
    if 0 in cache.shape:
        raise ValueError(f"the cache may have no empty dim, but is {list(cache.shape)}")


def draw_slot_mapping(draw: Draw, slots: int) -> Tensor:
    """Up to 12 distinct slots. None, a quarter or all of them are -1, as a padding token's is."""
    mapping = draw.permutation(slots)[: draw.size(0, 12)]
    is_padding = draw.integers(len(mapping), low=0, end=4) < draw.choice([0, 1, 4])
    return draw.place(mapping.masked_fill(is_padding, -1))

"""What multi-head latent attention adds: heads of which only a part is rotated, and one cache in place of two."""

from typing import Any

import torch
from torch import Tensor

from .paged_cache import check_cache, draw_slot_mapping, write_slots
from .rope import rotate
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range


@op(
    shapes={
        "plain": "T[tokens, heads, rank]",
        "turning": "T[tokens, heads, dims]",
        "angles": "float32[tokens, 2, pairs]",
    },
    invariant_over="tokens",
)
def rope_join(plain: Tensor, turning: Tensor, angles: Tensor, interleaved: bool = False) -> Tensor:
    """Each head's plain part, then its rotated part. However that is paired, it comes out as split halves."""
    x = turning.float()
    halves = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1) if interleaved else x
    return torch.cat([plain, rotate(halves, angles, interleaved=False).to(plain.dtype)], dim=-1)


@rope_join.check
def _check_join(plain: Tensor, turning: Tensor, angles: Tensor, interleaved: bool) -> None:
    if turning.shape[2] != 2 * angles.shape[2]:
        raise ValueError(f"angles has {angles.shape[2]} pairs, but turning has {turning.shape[2]} dims")


@rope_join.inputs
def _join_inputs(draw: Draw) -> dict[str, Any]:
    tokens, heads, pairs = draw.size(0, 9), draw.size(1, 3), draw.size(1, 33)
    return {
        "plain": draw.floats(tokens, heads, draw.size(1, 70)),
        "turning": draw.floats(tokens, heads, 2 * pairs),
        "angles": draw.floats(tokens, 2, pairs, dtype=torch.float32),
        "interleaved": draw.flag(),
    }


@op(
    shapes={"entries": "T[tokens, width]", "slot_mapping": "int64[tokens]", "cache": "T[blocks, block_size, width]"},
    mutates=["cache"],
    exact=True,
)
def latent_cache_write(entries: Tensor, slot_mapping: Tensor, cache: Tensor) -> None:
    """Copy each token's latent and rotary key into its slot. Slots are distinct, and -1 stores nothing."""
    write_slots(cache[:, :, None], slot_mapping, entries[:, None])


@latent_cache_write.check
def _check_write(entries: Tensor, slots: Tensor, cache: Tensor) -> None:
    check_cache(cache)
    check_range("slot_mapping", slots, -1, cache.shape[0] * cache.shape[1])


@latent_cache_write.inputs
def _write_inputs(draw: Draw) -> dict[str, Any]:
    blocks, block_size, width = draw.size(1, 4), draw.choice([1, 4, 5, 32]), draw.choice([1, 6, 40, 576])
    slots = draw_slot_mapping(draw, blocks * block_size)
    return {
        "entries": draw.floats(len(slots), width),
        "slot_mapping": slots,
        "cache": draw.place(draw.floats(blocks, block_size, width), dense=True),
    }

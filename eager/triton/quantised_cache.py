"""A program quantises one token's key and value for one head."""

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import next_power_of_2

from .tiles import load_f32, program_id, quantise_rows, tile_range, warps_for


@Launchable
@triton.jit(do_not_specialize=["blocks"])
def _round_and_store(
    keys: tl.tensor, values: tl.tensor, slots: tl.tensor, key_cache: tl.tensor, key_strides: tl.tuple,
    value_cache: tl.tensor, value_strides: tl.tuple, scales: tl.tensor, scale_strides: tl.tuple,
    blocks: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    token, head, dim = program_id(0), program_id(1), tile_range(0, DIMS)[None, :]
    slot, mask = tl.load(slots + token), dim < HEAD_DIM
    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    if (slot >= 0) & (block < blocks):
        source = (token * tl.num_programs(1) + head) * HEAD_DIM + dim
        key_cache += block * key_strides[0] + head * key_strides[1] + offset * key_strides[3]
        value_cache += block * value_strides[0] + head * value_strides[1] + offset * value_strides[2]
        scales += block * scale_strides[0] + head * scale_strides[1] + offset * scale_strides[3]
        codes, scale = quantise_rows(load_f32(keys + source, mask))
        tl.store(key_cache + dim * key_strides[2], codes, mask)
        tl.store(scales, tl.sum(scale))
        codes, scale = quantise_rows(load_f32(values + source, mask))
        tl.store(value_cache + dim * value_strides[3], codes, mask)
        tl.store(scales + scale_strides[2], tl.sum(scale))


def quantised_cache_write(
    keys: Tensor, values: Tensor, slot_mapping: Tensor, key_cache: Tensor, value_cache: Tensor, scales: Tensor
) -> None:
    blocks, kv_heads, head_dim, block_size = key_cache.shape
    if len(keys):
        dims = next_power_of_2(head_dim)
        _round_and_store[len(keys), kv_heads](
            keys.contiguous(), values.contiguous(), slot_mapping.contiguous(), key_cache, key_cache.stride(),
            value_cache, value_cache.stride(), scales, scales.stride(), blocks, head_dim, block_size, dims,
            num_warps=warps_for(dims),
        )  # fmt: skip

"""One program for each head, or each token."""

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import next_power_of_2

from .tiles import load_f32, program_id, tile_range, warps_for


@Launchable
@triton.jit
def _join(
    out: tl.tensor, plain: tl.tensor, plain_strides: tl.tuple, turning: tl.tensor, strides: tl.tuple, angles: tl.tensor,
    RANK: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, DIMS: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    token, head, dim, pair = program_id(0), program_id(1), tile_range(0, DIMS), tile_range(0, HALF)
    out += (token * tl.num_programs(1) + head) * (RANK + 2 * PAIRS)
    plain += token * plain_strides[0] + head * plain_strides[1]
    tl.store(out + dim, tl.load(plain + dim * plain_strides[2], dim < RANK), dim < RANK)
    mask, turning = pair < PAIRS, turning + token * strides[0] + head * strides[1]
    a = load_f32(turning + (2 * pair if INTERLEAVED else pair) * strides[2], mask)
    b = load_f32(turning + (2 * pair + 1 if INTERLEAVED else PAIRS + pair) * strides[2], mask)
    angles += 2 * token * PAIRS + pair
    cos, sin = load_f32(angles, mask), load_f32(angles + PAIRS, mask)
    tl.store(out + RANK + pair, a * cos - b * sin, mask)
    tl.store(out + RANK + PAIRS + pair, b * cos + a * sin, mask)


def rope_join(plain: Tensor, turning: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    (tokens, heads, rank), pairs = plain.shape, angles.shape[2]
    out = plain.new_empty(tokens, heads, rank + 2 * pairs)
    if out.numel():
        dims, half = (next_power_of_2(max(size, 1)) for size in (rank, pairs))
        _join[tokens, heads](
            out, plain, plain.stride(), turning, turning.stride(), angles.contiguous(),
            rank, pairs, bool(interleaved), dims, half, num_warps=warps_for(dims),
        )  # fmt: skip
    return out


@Launchable
@triton.jit(do_not_specialize=["blocks"])
def _write(
    cache: tl.tensor, cache_strides: tl.tuple, entries: tl.tensor, strides: tl.tuple, slots: tl.tensor,
    blocks: tl.tensor, BLOCK_SIZE: tl.constexpr, WIDTH: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    token, dim = program_id(0), tile_range(0, DIMS)
    slot = tl.load(slots + token)
    stored = (dim < WIDTH) & (slot >= 0) & (slot // BLOCK_SIZE < blocks)
    cache += slot // BLOCK_SIZE * cache_strides[0] + slot % BLOCK_SIZE * cache_strides[1]
    tl.store(cache + dim * cache_strides[2], tl.load(entries + token * strides[0] + dim * strides[1], stored), stored)


def latent_cache_write(entries: Tensor, slot_mapping: Tensor, cache: Tensor) -> None:
    if len(entries):
        dims = next_power_of_2(cache.shape[2])
        _write[(len(entries),)](
            cache, cache.stride(), entries, entries.stride(), slot_mapping.contiguous(), *cache.shape, dims,
            num_warps=warps_for(dims),
        )  # fmt: skip

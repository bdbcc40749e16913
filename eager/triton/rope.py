"""Rotary angles, and the rotation with the paged write. A program takes one head of a few tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import ceil_div, next_power_of_2

from .tiles import contiguous, load_f32, program_id, tile_range, warps_for

_TOKENS = 8  # in a program; they are neighbours in the transposed key cache, so their writes share sectors


@triton.jit
def store_angles(
    out: tl.tensor, token: tl.tensor, pair: tl.tensor, position: tl.tensor, frequency: tl.tensor, scale: tl.tensor,
    PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    angle = position.to(tl.float32) * frequency
    tl.store(out + 2 * token * PAIRS + pair, tl.cos(angle) * scale, pair < PAIRS)
    tl.store(out + (2 * token + 1) * PAIRS + pair, tl.sin(angle) * scale, pair < PAIRS)


@Launchable
@triton.jit
def _angles(
    out: tl.tensor, positions: tl.tensor, inv_freq: tl.tensor, scale: tl.tensor,
    PAIRS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, pair = program_id(0), tile_range(0, WIDTH)
    store_angles(out, token, pair, tl.load(positions + token), load_f32(inv_freq + pair, pair < PAIRS), scale, PAIRS)


def rope_angles(positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
    out = inv_freq.new_empty(len(positions), 2, len(inv_freq), dtype=torch.float32)
    if out.numel():
        width = next_power_of_2(len(inv_freq))
        _angles[(len(out),)](
            out, positions.contiguous(), inv_freq.contiguous(), float(scale), len(inv_freq), width, num_warps=2
        )
    return out


@triton.jit
def _rotated(
    head: tl.tensor, step: tl.tensor, dim: tl.tensor, mask: tl.tensor, angles: tl.tensor, norm: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Heads [tokens, dims], normalised and rotated. Each dim loads its partner too, which L1 then serves."""
    x = load_f32(head + dim * step, mask)
    if norm is not None:
        inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps))
        x = x * inverse * (load_f32(norm + dim, dim < HEAD_DIM) + offset)
    if PAIRS > 0:
        if INTERLEAVED:
            is_first, pair, partner = dim % 2 == 0, dim // 2, dim ^ 1
        else:
            is_first, pair, partner = dim < PAIRS, dim % PAIRS, (dim + PAIRS) % (2 * PAIRS)
        is_rotary = mask & (dim < 2 * PAIRS)
        other = load_f32(head + partner * step, is_rotary)
        if norm is not None:
            other = other * inverse * (load_f32(norm + partner, dim < 2 * PAIRS) + offset)
        cos, sin = load_f32(angles + pair, is_rotary), load_f32(angles + PAIRS + pair, is_rotary)
        x = tl.where(is_rotary, x * cos + tl.where(is_first, -other, other) * sin, x)
    return x


@triton.jit
def store_head(
    cache: tl.tensor, strides: tl.tuple, slot: tl.tensor, head: tl.tensor, dim: tl.tensor, y: tl.tensor,
    mask: tl.tensor, blocks: tl.tensor, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """The strides are in the value cache's order. A slot out of range stores nothing."""
    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    place = cache + block * strides[0] + head * strides[1] + offset * strides[2] + dim * strides[3]
    tl.store(place, y, mask & (slot >= 0) & (block < blocks))


def cache_arguments(keys: Tensor, values: Tensor) -> tuple[object, ...]:
    """Each cache, and its strides for `store_head`."""
    block, head, dim, offset = keys.stride()
    return keys, (block, head, offset, dim), values, values.stride()


@Launchable
@triton.jit(do_not_specialize=["tokens", "blocks"])
def _rotate_and_store(
    q: tl.tensor, qkv: tl.tensor, qkv_strides: tl.tuple, slots: tl.tensor,
    keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple,
    angles: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor, norm_offset: tl.tensor,
    tokens: tl.tensor, blocks: tl.tensor, ALTERNATING: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, TOKENS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    token, head, dim = tile_range(program_id(0), TOKENS)[:, None], program_id(1), tile_range(0, DIMS)[None, :]
    mask = (token < tokens) & (dim < HEAD_DIM)
    step = qkv_strides[1]
    source = qkv + token * qkv_strides[0] + head * HEAD_DIM * step
    if PAIRS > 0:
        angles += token * (2 * PAIRS)
    if head < HEADS:
        query = _rotated(source, step, dim, mask, angles, q_norm, eps, norm_offset, HEAD_DIM, PAIRS, INTERLEAVED)
        tl.store(q + (token * HEADS + head) * HEAD_DIM + dim, query, mask)
    else:
        slot = token if slots is None else tl.load(slots + token, token < tokens, -1)
        kv_head = head - HEADS
        if ALTERNATING:
            source += kv_head * HEAD_DIM * step
        key = _rotated(source, step, dim, mask, angles, k_norm, eps, norm_offset, HEAD_DIM, PAIRS, INTERLEAVED)
        store_head(keys, key_strides, slot, kv_head, dim, key, mask, blocks, BLOCK_SIZE)
        value = tl.load(source + ((1 if ALTERNATING else KV_HEADS) * HEAD_DIM + dim) * step, mask)
        store_head(values, value_strides, slot, kv_head, dim, value, mask, blocks, BLOCK_SIZE)


def rope_heads(qkv: Tensor, kv_heads: int, head_dim: int, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and values are written as a cache in which each token has a block."""
    keys, values = (qkv.new_empty(len(qkv), kv_heads, head_dim) for _ in range(2))
    return rope_cache_write(qkv, None, keys[..., None], values[:, :, None], *options), keys, values


def rope_cache_write(qkv: Tensor, slot_mapping: Tensor | None, key_cache: Tensor, *rest: Any) -> Tensor:
    _, kv_heads, head_dim, _ = key_cache.shape
    q = qkv.new_empty(len(qkv), qkv.shape[1] // head_dim - 2 * kv_heads, head_dim)
    return rotate_and_store(q, qkv, slot_mapping, key_cache, *rest)


def rotate_and_store(
    q: Tensor,
    qkv: Tensor,
    slot_mapping: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    angles: Tensor | None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    norm_offset: float = 0.0,
    alternating: bool = False,
) -> Tensor:
    """Fills and returns `q`, whose dtype need not be that of `qkv`."""
    (tokens, heads, _), (blocks, kv_heads, head_dim, block_size) = q.shape, key_cache.shape
    if tokens:
        pairs = 0 if angles is None else angles.shape[2]
        dims = next_power_of_2(head_dim)
        _rotate_and_store[ceil_div(tokens, _TOKENS), heads + kv_heads](
            q, qkv, qkv.stride(), contiguous(slot_mapping), *cache_arguments(key_cache, value_cache),
            contiguous(angles), contiguous(q_norm), contiguous(k_norm), float(eps), float(norm_offset),
            tokens, blocks, bool(alternating),
            heads, kv_heads, head_dim, block_size, pairs, bool(interleaved), _TOKENS, dims,
            num_warps=warps_for(_TOKENS * dims),
        )  # fmt: skip
    return q

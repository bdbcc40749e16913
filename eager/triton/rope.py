"""Rotary angles, and the rotation with the paged write. A program takes one head of a few tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops.runtime.integers import ceil_div

from .tiles import contiguous, load_f32, next_power_of_2, program_id, tile_range, warps_for

_TOKENS = 8  # in a program; they are neighbours in the transposed key cache, so their writes share sectors


@triton.jit
def store_angles(
    out: tl.tensor, token: tl.tensor, pair: tl.tensor, position: tl.tensor, frequency: tl.tensor, scale: tl.tensor,
    PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    angle = position.to(tl.float32) * frequency
    tl.store(out + 2 * token * PAIRS + pair, tl.cos(angle) * scale, pair < PAIRS)
    tl.store(out + (2 * token + 1) * PAIRS + pair, tl.sin(angle) * scale, pair < PAIRS)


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
        block, offset, kv_head = slot // BLOCK_SIZE, slot % BLOCK_SIZE, head - HEADS
        stored = mask & (slot >= 0) & (block < blocks)
        if ALTERNATING:
            source += kv_head * HEAD_DIM * step
        key = _rotated(source, step, dim, mask, angles, k_norm, eps, norm_offset, HEAD_DIM, PAIRS, INTERLEAVED)
        key_head = keys + block * key_strides[0] + kv_head * key_strides[1]
        tl.store(key_head + dim * key_strides[2] + offset * key_strides[3], key, stored)
        value = tl.load(source + ((1 if ALTERNATING else KV_HEADS) * HEAD_DIM + dim) * step, mask)
        value_head = values + block * value_strides[0] + kv_head * value_strides[1]
        tl.store(value_head + offset * value_strides[2] + dim * value_strides[3], value, stored)


def rope_heads(qkv: Tensor, kv_heads: int, head_dim: int, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and values are written as a cache in which each token has a block."""
    keys, values = (qkv.new_empty(len(qkv), kv_heads, head_dim) for _ in range(2))
    return rope_cache_write(qkv, None, keys[..., None], values[:, :, None], *options), keys, values


def rope_cache_write(
    qkv: Tensor,
    slot_mapping: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    angles: Tensor | None,
    interleaved: bool,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    norm_offset: float,
    alternating: bool,
) -> Tensor:
    blocks, kv_heads, head_dim, block_size = key_cache.shape
    tokens, heads = len(qkv), qkv.shape[1] // head_dim - 2 * kv_heads
    q = qkv.new_empty(tokens, heads, head_dim)
    if tokens:
        pairs = 0 if angles is None else angles.shape[2]
        dims = next_power_of_2(head_dim)
        _rotate_and_store[ceil_div(tokens, _TOKENS), heads + kv_heads](
            q, qkv, qkv.stride(), contiguous(slot_mapping),
            key_cache, key_cache.stride(), value_cache, value_cache.stride(),
            contiguous(angles), contiguous(q_norm), contiguous(k_norm), float(eps), float(norm_offset),
            tokens, blocks, bool(alternating),
            heads, kv_heads, head_dim, block_size, pairs, bool(interleaved), _TOKENS, dims,
            num_warps=warps_for(_TOKENS * dims),
        )  # fmt: skip
    return q

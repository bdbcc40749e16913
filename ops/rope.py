"""Rotary positions, and the write of a step's keys and values into the paged cache."""

from typing import Any

import torch
from torch import Tensor

from .norms import unit_rms
from .paged_cache import CACHE_SHAPES, check_cache, draw_slot_mapping, write_heads
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range

_HEAD_DIMS = 2, 6, 40, 64, 80, 96, 256  # that tests draw


@op(shapes={"positions": "int64[tokens]", "inv_freq": "float[pairs]"}, invariant_over="tokens")
def rope_angles(positions: Tensor, inv_freq: Tensor, scale: float = 1.0) -> Tensor:
    """The cosine and sine of position * inv_freq, times scale, as float32 [tokens, 2, pairs]."""
    angles = positions[:, None].float() * inv_freq.float()
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale


@rope_angles.inputs
def _angle_inputs(draw: Draw) -> dict[str, Any]:
    return {
        "positions": draw.integers(draw.size(0, 9), low=0, end=draw.choice([10, 200_000])),
        "inv_freq": draw.floats(draw.size(1, 40)),
        "scale": draw.choice([1.0, 1.25]),
    }


_SHAPES = {
    "qkv": "T[tokens, width]",
    "angles": "float32[tokens, 2, pairs]",
    "q_norm": "T[head_dim]",
    "k_norm": "T[head_dim]",
}


@op(shapes=_SHAPES, sums_over="head_dim", invariant_over="tokens")
def rope_heads(
    qkv: Tensor,
    kv_heads: int,
    head_dim: int,
    angles: Tensor | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    alternating: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated queries, the rotated keys and the values, each as [tokens, heads, head_dim].

    qkv is the query, key and value heads side by side, or with `alternating` the queries and then k0, v0, k1, v1.
    With the weights `q_norm` or `k_norm`, plus their offset, those heads are RMS-normalised first. `angles` rotate
    the first 2 * pairs dims of a head, paired as split halves or as neighbours. Rounds once.
    """
    heads: Tensor = qkv.unflatten(1, (qkv.shape[1] // head_dim, head_dim))
    q, kv = heads[:, : -2 * kv_heads].float(), heads[:, -2 * kv_heads :]
    if alternating:
        k, v = kv[:, 0::2].float(), kv[:, 1::2]
    else:
        k, v = kv[:, :kv_heads].float(), kv[:, kv_heads:]
    if q_norm is not None:
        q = unit_rms(q, eps) * (q_norm.float() + norm_offset)
    if k_norm is not None:
        k = unit_rms(k, eps) * (k_norm.float() + norm_offset)
    if angles is not None:
        q, k = rotate(q, angles, interleaved), rotate(k, angles, interleaved)
    return q.to(qkv.dtype, copy=True), k.to(qkv.dtype, copy=True), v.clone()


@op(
    shapes={"qkv": _SHAPES["qkv"], "slot_mapping": "int64[tokens]"} | CACHE_SHAPES | _SHAPES,
    mutates=["key_cache", "value_cache"],
    sums_over="head_dim",
)
def rope_cache_write(
    qkv: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    angles: Tensor | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    alternating: bool = False,
) -> Tensor:
    """As `rope_heads`, but it stores the keys and values and returns the queries.

    Slots are distinct, and -1 stores nothing.
    """
    _, kv_heads, head_dim, _ = key_cache.shape
    options = angles, interleaved, q_norm, k_norm, eps, norm_offset, alternating
    q, k, v = rope_heads.definition(qkv, kv_heads, head_dim, *options)
    write_heads(k, v, slot_mapping, key_cache, value_cache)
    return q


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE to the first 2 * pairs dims of x [tokens, heads, head_dim]."""
    cos, sin, pairs = angles[:, None, 0], angles[:, None, 1], angles.shape[2]
    rotary, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if interleaved:
        a, b = rotary[..., 0::2], rotary[..., 1::2]
    else:
        a, b = rotary[..., :pairs], rotary[..., pairs:]
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2)
    return torch.cat([rotated.flatten(-2), rest], dim=-1)


@rope_heads.check
def _check_heads(
    qkv: Tensor,
    kv_heads: int,
    head_dim: int,
    angles: Tensor | None,
    interleaved: bool,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    *_: Any,
) -> None:
    if not all(type(size) is int and size > 0 for size in (kv_heads, head_dim)):
        raise ValueError(f"kv_heads and head_dim must be positive integers, but are {kv_heads!r} and {head_dim!r}")
    if qkv.shape[1] % head_dim or qkv.shape[1] <= 2 * kv_heads * head_dim:
        raise ValueError(
            f"qkv must hold query heads, {kv_heads} key heads and {kv_heads} value heads of size {head_dim}, "
            f"but is {qkv.shape[1]} wide"
        )
    if angles is not None and 2 * angles.shape[2] > head_dim:
        raise ValueError(f"angles has {angles.shape[2]} pairs, but a head of size {head_dim} holds fewer")
    if any(norm is not None and len(norm) != head_dim for norm in (q_norm, k_norm)):
        raise ValueError(f"q_norm and k_norm must have a weight for each of a head's {head_dim} dims")


@rope_cache_write.check
def _check_write(qkv: Tensor, slots: Tensor, key_cache: Tensor, value_cache: Tensor, *options: Any) -> None:
    check_cache(key_cache)
    blocks, kv_heads, head_dim, block_size = key_cache.shape
    _check_heads(qkv, kv_heads, head_dim, *options)
    check_range("slot_mapping", slots, -1, blocks * block_size)


def _draw_heads(draw: Draw, tokens: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    angles = draw.floats(tokens, 2, draw.choice([head_dim // 2, head_dim // 4]), dtype=torch.float32)
    return {
        "qkv": draw.floats(tokens, kv_heads * (draw.size(1, 3) + 2) * head_dim),
        "angles": draw.choice([angles, None]),
        "interleaved": draw.flag(),
        "q_norm": draw.floats(head_dim) if draw.flag() else None,
        "k_norm": draw.floats(head_dim) if draw.flag() else None,
        "eps": draw.choice([1e-6, 0.5]),
        "alternating": draw.flag(),
        "norm_offset": draw.choice([0.0, 1.0]),
    }


@rope_heads.inputs
def _head_inputs(draw: Draw) -> dict[str, Any]:
    kv_heads, head_dim = draw.size(1, 3), draw.choice(_HEAD_DIMS)
    return _draw_heads(draw, draw.size(0, 12), kv_heads, head_dim) | {"kv_heads": kv_heads, "head_dim": head_dim}


@rope_cache_write.inputs
def _write_inputs(draw: Draw) -> dict[str, Any]:
    blocks, kv_heads, block_size = draw.size(1, 4), draw.size(1, 3), draw.choice([1, 4, 5, 32])
    head_dim = draw.choice(_HEAD_DIMS)
    slots = draw_slot_mapping(draw, blocks * block_size)
    return _draw_heads(draw, len(slots), kv_heads, head_dim) | {
        "slot_mapping": slots,
        "key_cache": draw.place(draw.floats(blocks, kv_heads, head_dim, block_size), dense=True),
        "value_cache": draw.place(draw.floats(blocks, kv_heads, block_size, head_dim), dense=True),
    }

"""Two ops in one, for a device on which each launch costs more than its work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .activations import gated_activation
from .matmul import Dense, linear
from .paged_cache import CACHE_SHAPES, draw_slot_mapping, write_heads
from .rope import rope_cache_write, rope_heads
from .runtime.draw import Draw
from .runtime.registry import Op, op


def can_fuse(fused: Op[..., Any], x: Tensor) -> bool:
    """Whether the device has the fused kernel, and using it would skip no user's kernel for either part."""
    return fused.kernels[0].device == x.device.type and all(part.kernels[0].native for part in fused.fuses)


@op(shapes={"x": "float[tokens, inputs]"}, sums_over="inputs", invariant_over="tokens")
def gated_linear(x: Tensor, weights: Sequence[Dense], kind: str) -> Tensor:
    """`gated_activation` of `linear`, whose two weights are gate and up. Rounds once."""
    return gated_activation.definition(linear.definition(x, weights, float32=True), kind).to(x.dtype)


gated_linear.fuses = linear, gated_activation


def _term_size(given: dict[str, Any]) -> float:
    """Each factor's error is scaled by the other, and by at most 1.13, the steepest slope of an activation."""
    factors = linear.definition(given["x"], given["weights"], float32=True).nan_to_num(0, 0, 0)
    return 2.13 * max(float(factors.abs().max()), 1.0) ** 2 if factors.numel() else 1.0


gated_linear.term_size = _term_size


@gated_linear.check
def _check(x: Tensor, weights: Sequence[Dense], kind: str) -> None:
    linear.validate((x, weights, False))
    gated_activation.validate((torch.empty(0, 2, device="meta"), kind))
    if len(weights) != 2 or weights[0].matrix.shape != weights[1].matrix.shape:
        raise ValueError("weights must be gate and up, of one shape")


@gated_linear.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    inputs, outputs = draw.size(1, draw.choice([40, 200, 1200])), draw.size(1, draw.choice([20, 150]))
    biases = [draw.floats(outputs) if draw.flag() else None for _ in range(2)]
    return {
        "x": draw.floats(draw.size(0, draw.choice([8, 40, 100])), inputs),
        "weights": [Dense(draw.floats(outputs, inputs, scale=inputs**-0.5), bias) for bias in biases],
        "kind": draw.choice(["silu", "gelu", "gelu_tanh", "relu"]),
    }


@op(
    shapes={"x": "T[tokens, inputs]", "slot_mapping": "int64[tokens]", "angles": "float32[tokens, 2, pairs]"}
    | CACHE_SHAPES,
    mutates=["key_cache", "value_cache"],
    sums_over="inputs",
)
def qkv_cache_write(
    x: Tensor, weights: Sequence[Dense], slot_mapping: Tensor, key_cache: Tensor, value_cache: Tensor, angles: Tensor
) -> Tensor:
    """`rope_cache_write` of `linear`, whose weights give the queries, the keys and the values. Rounds once."""
    _, kv_heads, head_dim, _ = key_cache.shape
    heads = rope_heads.definition(linear.definition(x, weights, float32=True), kv_heads, head_dim, angles)
    q, k, v = (each.to(x.dtype) for each in heads)
    write_heads(k, v, slot_mapping, key_cache, value_cache)
    return q


qkv_cache_write.fuses = linear, rope_cache_write


def _rotated_term_size(given: dict[str, Any]) -> float:
    """A rotation adds two sums, each times a sine or a cosine."""
    angles = given["angles"].nan_to_num(0, 0, 0)
    return 2 * max(float(angles.abs().max()), 1.0) if angles.numel() else 1.0


qkv_cache_write.term_size = _rotated_term_size


@qkv_cache_write.check
def _check_write(x: Tensor, weights: Sequence[Dense], *rest: Tensor) -> None:
    linear.validate((x, weights, False))
    qkv = x.new_empty(()).expand(len(x), sum(len(weight.matrix) for weight in weights))
    rope_cache_write.validate(rope_cache_write.positional((qkv, *rest), {}))


@qkv_cache_write.inputs
def _write_inputs(draw: Draw) -> dict[str, Any]:
    blocks, kv_heads, block_size = draw.size(1, 4), draw.size(1, 2), draw.choice([1, 5, 32])
    inputs, head_dim = draw.size(1, draw.choice([40, 600])), draw.choice([6, 16, 32, 48])
    slots = draw_slot_mapping(draw, blocks * block_size)
    heads = kv_heads * draw.size(1, 2)
    widths = [head_dim * count for count in draw.choice([[heads, kv_heads, kv_heads], [heads + 2 * kv_heads]])]
    return {
        "x": draw.floats(len(slots), inputs),
        "weights": [
            Dense(draw.floats(width, inputs, scale=inputs**-0.5), draw.floats(width) if draw.flag() else None)
            for width in widths
        ],
        "slot_mapping": slots,
        "key_cache": draw.place(draw.floats(blocks, kv_heads, head_dim, block_size), dense=True),
        "value_cache": draw.place(draw.floats(blocks, kv_heads, block_size, head_dim), dense=True),
        "angles": draw.floats(len(slots), 2, draw.choice([head_dim // 2] * 2 + [head_dim // 4]), dtype=torch.float32),
    }

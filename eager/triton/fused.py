"""Matmuls of few tokens that also do the next op's work. With more tokens, that op reads the matmul's float32 sums.

A program has the columns that the next op joins: the same ones of gate and of up, or both dims of RoPE's pairs.
"""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops import Dense
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.scope import is_invariant

from . import matmul
from .activations import activate, gated_activation_into
from .matmul import load_inputs, load_weights
from .rope import cache_arguments, rotate_and_store, store_head
from .tiles import dot, load_f32, program_id, tile_range


@Launchable
@triton.jit(do_not_specialize=["tokens"])
def _gated_matmul(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, matrices: tl.tuple, strides: tl.tuple, biases: tl.tuple,
    tokens: tl.tensor, KIND: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tile_range(0, TOKENS)[:, None], tile_range(program_id(0), COLUMNS)[None, :]
    gate, up = tl.zeros((TOKENS, COLUMNS), tl.float32), tl.zeros((TOKENS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(INPUTS, DEPTH)):
        k = tile_range(step, DEPTH)
        x_tile = load_inputs(x, x_strides, token, k, tokens, INPUTS)
        gate = dot(x_tile, load_weights(matrices[0], strides[0], column, k, OUTPUTS, INPUTS), gate)
        up = dot(x_tile, load_weights(matrices[1], strides[1], column, k, OUTPUTS, INPUTS), up)
    if biases[0] is not None:
        gate += load_f32(biases[0] + column, column < OUTPUTS)
    if biases[1] is not None:
        up += load_f32(biases[1] + column, column < OUTPUTS)
    tl.store(out + token * OUTPUTS + column, activate(gate, KIND) * up, (token < tokens) & (column < OUTPUTS))


@Launchable
@triton.jit(do_not_specialize=["tokens", "blocks"])
def _rotated_matmul(
    q: tl.tensor, x: tl.tensor, x_strides: tl.tuple, matrices: tl.tuple, strides: tl.tuple, biases: tl.tuple,
    slots: tl.tensor, keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple,
    angles: tl.tensor, tokens: tl.tensor, blocks: tl.tensor, STARTS: tl.constexpr, INPUTS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAIRS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile lies within a head. Its even columns are from the head's first half, and the odd ones their partners."""
    token, place = tile_range(0, TOKENS)[:, None], tile_range(program_id(0), COLUMNS)[None, :]
    head, is_real = program_id(0) * COLUMNS // (2 * PAIRS), token < tokens
    output = head * (2 * PAIRS) + place // 2 % PAIRS + place % 2 * PAIRS
    acc = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for i in tl.static_range(len(matrices)):
        if (head * (2 * PAIRS) >= STARTS[i]) & (head * (2 * PAIRS) < STARTS[i + 1]):
            for step in range(tl.cdiv(INPUTS, DEPTH)):
                k = tile_range(step, DEPTH)
                w_tile = load_weights(matrices[i], strides[i], output - STARTS[i], k, STARTS[i + 1] - STARTS[i], INPUTS)
                acc = dot(load_inputs(x, x_strides, token, k, tokens, INPUTS), w_tile, acc)
            if biases[i] is not None:
                acc += tl.load(biases[i] + output - STARTS[i]).to(tl.float32)
    first, second = acc.reshape(TOKENS, COLUMNS // 2, 2).split()
    pair = tile_range(program_id(0), COLUMNS // 2)[None, :] % PAIRS
    if head < HEADS + KV_HEADS:
        cos = load_f32(angles + 2 * token * PAIRS + pair, is_real)
        sin = load_f32(angles + (2 * token + 1) * PAIRS + pair, is_real)
        first, second = first * cos - second * sin, second * cos + first * sin
    slot = tl.load(slots + token, is_real, -1)
    for half in tl.static_range(2):
        dim, y = pair + half * PAIRS, first if half == 0 else second
        if head < HEADS:
            tl.store(q + (token * HEADS + head) * (2 * PAIRS) + dim, y, is_real)
        elif head < HEADS + KV_HEADS:
            store_head(keys, key_strides, slot, head - HEADS, dim, y, is_real, blocks, BLOCK_SIZE)
        else:
            store_head(values, value_strides, slot, head - HEADS - KV_HEADS, dim, y, is_real, blocks, BLOCK_SIZE)


def _is_fused(x: Tensor) -> bool:
    return matmul.backend_for(x) == "triton" and not is_invariant()


def variant(x: Tensor, *_: object) -> tuple[object, ...]:
    return _is_fused(x), *matmul.variant(x)


def gated_linear(x: Tensor, weights: Sequence[Dense], kind: str) -> Tensor:
    outputs = weights[0].matrix.shape[0]
    out = x.new_empty(x.shape[0], outputs)
    if not _is_fused(x):
        return gated_activation_into(out, matmul.linear(x, weights, float32=True), kind)
    if out.numel():
        tile = matmul.tile_for(x, outputs, matmul.tile_tokens(x))
        _gated_matmul[(ceil_div(outputs, tile.columns),)](
            out, x, x.stride(), *matmul.dense_arguments(weights), x.shape[0], kind, outputs, x.shape[1], *tile,
            num_warps=4, num_stages=3,
        )  # fmt: skip
    return out


def qkv_cache_write(
    x: Tensor, weights: Sequence[Dense], slot_mapping: Tensor, key_cache: Tensor, value_cache: Tensor, angles: Tensor
) -> Tensor:
    blocks, kv_heads, head_dim, block_size = key_cache.shape
    starts = tuple(accumulate((len(weight.matrix) for weight in weights), initial=0))
    q = x.new_empty(len(x), starts[-1] // head_dim - 2 * kv_heads, head_dim)
    tile = matmul.tile_for(x, starts[-1], matmul.tile_tokens(x))
    has_whole_tiles = head_dim % tile.columns == 0 and not any(start % head_dim for start in starts)
    if not (_is_fused(x) and has_whole_tiles and 2 * angles.shape[2] == head_dim):
        return rotate_and_store(
            q, matmul.linear(x, weights, float32=True), slot_mapping, key_cache, value_cache, angles
        )
    if len(x):
        _rotated_matmul[(starts[-1] // tile.columns,)](
            q, x, x.stride(), *matmul.dense_arguments(weights), slot_mapping.contiguous(),
            *cache_arguments(key_cache, value_cache), angles.contiguous(), len(x), blocks, starts, x.shape[1],
            q.shape[1], kv_heads, head_dim // 2, block_size, *tile, num_warps=4, num_stages=4, maxnreg=255,
        )  # fmt: skip
    return q

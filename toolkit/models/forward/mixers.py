"""The first half of a layer, in which a token sees earlier tokens: attention, or a recurrence.

Ops get their arguments by position here, since a call with keywords takes the slow path through the registry.
"""

import torch
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.parts import Attention, DeltaNet, LatentAttention, ShortConv
from graphswitch.models.step import LayerCache, Step
from graphswitch.ops.fused import can_fuse, qkv_cache_write
from graphswitch.ops.scaling import DTYPE_NAMES

from .projections import is_dense, normalise, project


def mix_tokens(
    x: Tensor,
    mixer: Attention | LatentAttention | ShortConv | DeltaNet,
    cache: LayerCache,
    step: Step,
    angles: Tensor | None,
) -> Tensor:
    """All but the output projection."""
    if isinstance(mixer, Attention):
        return _attend(x, mixer, cache, step, angles)
    if isinstance(mixer, LatentAttention):
        assert angles is not None
        return _attend_to_latents(x, mixer, cache[0], step, angles)
    slots, starts = step.state_slots, step.query_starts
    assert slots is not None
    x = project(x, mixer.into, step)
    if isinstance(mixer, ShortConv):
        is_gated = True
        return ops.causal_conv(x, mixer.weight, cache[0], slots, starts, mixer.bias, is_gated)
    conv_states, delta_states = cache
    channels = mixer.weight.shape[0]
    qkv = ops.causal_conv(x[:, :channels], mixer.weight, conv_states, slots, starts)
    return ops.gated_delta(qkv, x[:, channels:], delta_states, slots, starts, *mixer.rule)


def store_keys(x: Tensor, attention: Attention, cache: LayerCache, step: Step, angles: Tensor | None) -> None:
    """Only write the tokens' keys and values into the cache."""
    _rotate_and_store(project(x, attention.qkv, step), attention, cache, step, angles)


def _attend(x: Tensor, attention: Attention, cache: LayerCache, step: Step, angles: Tensor | None) -> Tensor:
    keys, values = cache[:2]
    cache_scales = cache[2] if len(cache) > 2 else None  # only an 8-bit cache has them
    head_dim = keys.shape[2]
    if can_fuse(qkv_cache_write, x) and angles is not None and cache_scales is None and _only_rotates(attention):
        q = qkv_cache_write(x, attention.qkv.weights, step.slot_mapping, keys, values, angles)
    elif attention.source is None:
        qkv = project(x, attention.qkv, step)
        q = _rotate_and_store(qkv, attention, cache, step, angles)
    else:  # an earlier layer has stored the keys and values, and qkv has only queries
        assert attention.q_norm is not None and angles is not None
        qkv = project(x, attention.qkv, step)
        q = _by_head(qkv, head_dim)
        q = normalise(q.flatten(0, 1), attention.q_norm).view(q.shape)
        q = ops.rope_join(q[..., :0], q, angles)
    if attention.is_gated:
        q = q[:, 0::2]  # the gates have been rotated as if they were queries, to no effect
    if attention.sharpening is not None:
        scales = ops.update_residual(ops.position_scales(step.positions, *attention.sharpening), DTYPE_NAMES[q.dtype])
        q = ops.apply_gate(q, scales[:, None].expand(q.shape), "relu").view(q.shape)  # they are positive
    ahead = step.media.ahead if step.media is not None and attention.sees_ahead else None
    y = ops.paged_attention(
        q,
        keys,
        values,
        step.block_tables,
        step.query_starts,
        step.seq_lens,
        attention.scale,
        attention.window,
        attention.cap,
        attention.sinks,
        ahead,
        cache_scales,
    )
    if attention.is_gated:
        gates = _by_head(qkv, head_dim)[:, 1 : 2 * q.shape[1] : 2]
    elif attention.head_gate is not None:
        gates = project(x, attention.head_gate, step)[..., None].expand(q.shape)
    else:
        return y
    return ops.apply_gate(y.view(q.shape), gates, "sigmoid")


def _only_rotates(attention: Attention) -> bool:
    """Whether nothing but RoPE lies between a plain matmul and the cache."""
    extras = attention.source, attention.q_norm, attention.k_norm, attention.wide_norms, attention.value_eps
    is_plain = is_dense(attention.qkv.weights) and not attention.qkv.adapters
    return is_plain and not (attention.is_gated or attention.alternating) and all(each is None for each in extras)


def _by_head(x: Tensor, head_dim: int) -> Tensor:
    heads: Tensor = x.unflatten(1, (x.shape[1] // head_dim, head_dim))
    return heads


def _rotate_and_store(
    qkv: Tensor, attention: Attention, cache: LayerCache, step: Step, angles: Tensor | None
) -> Tensor:
    """Apply the query and key norms and RoPE, write the keys and values into the cache, and return the queries."""
    keys, values = cache[:2]
    _, kv_heads, head_dim, _ = keys.shape
    if attention.wide_norms is not None:
        q, k, v = qkv.tensor_split((-2 * kv_heads * head_dim, -kv_heads * head_dim), 1)
        qkv = torch.cat([normalise(q, attention.wide_norms[0]), normalise(k, attention.wide_norms[1]), v], 1)
    if attention.value_eps is not None:
        qkv = ops.unit_heads(qkv, kv_heads, head_dim, attention.value_eps)
    norm = attention.q_norm
    q_weight, eps, offset = (None, 0.0, 0.0) if norm is None else (norm.weight, norm.eps, norm.offset)
    k_weight = None if attention.k_norm is None else attention.k_norm.weight
    interleaved = False
    options = angles, interleaved, q_weight, k_weight, eps, offset, attention.alternating
    if len(cache) == 2:
        return ops.rope_cache_write(qkv, step.slot_mapping, keys, values, *options)
    q, k, v = ops.rope_heads(qkv, kv_heads, head_dim, *options)
    ops.quantised_cache_write(k, v, step.slot_mapping, *cache)
    return q


def _attend_to_latents(x: Tensor, attention: LatentAttention, cache: Tensor, step: Step, angles: Tensor) -> Tensor:
    heads, rank, plain_dims = attention.into_latent.matrix.shape
    q = x
    if attention.q_down is not None:
        down, norm = attention.q_down
        q = normalise(project(x, down, step), norm)
    q = project(q, attention.q, step)
    q = q.unflatten(1, (heads, q.shape[1] // heads))

    kv = project(x, attention.kv, step)
    latent, rotary_key = normalise(kv[:, :rank], attention.kv_norm), kv[:, rank:]
    entries = ops.rope_join(latent[:, None], rotary_key[:, None], angles, attention.interleaved)
    ops.latent_cache_write(entries[:, 0], step.slot_mapping, cache)

    latent_q = ops.routed_linear(q[..., :plain_dims], (attention.into_latent,))
    q = ops.rope_join(latent_q, q[..., plain_dims:], angles, attention.interleaved)
    # The cache serves as one KV head, whose key is a whole entry and whose value is the entry's latent.
    keys, values = cache[:, None].mT, cache[:, None, :, :rank]
    x = ops.paged_attention(
        q, keys, values, step.block_tables, step.query_starts, step.seq_lens, attention.scale, attention.window
    )
    return ops.routed_linear(x.unflatten(1, (heads, rank)), (attention.out_of_latent,)).flatten(1)

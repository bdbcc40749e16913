"""The first half of a layer, in which a token sees those before it: attention, or a recurrence."""

from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.parts import Attention, DeltaNet, LatentAttention, ShortConv
from graphswitch.models.step import LayerCache, Step

from .projections import normalise, project


def mix_tokens(
    x: Tensor,
    a: Attention | LatentAttention | ShortConv | DeltaNet,
    cache: LayerCache,
    step: Step,
    angles: Tensor | None,
) -> Tensor:
    """All but the output projection."""
    if isinstance(a, Attention):
        return attend(x, a, cache, step, angles)
    if isinstance(a, LatentAttention):
        assert angles is not None
        return attend_to_latents(x, a, cache[0], step, angles)
    assert step.state_slots is not None
    x, rows, channels = project(x, a.into), (step.state_slots, step.query_starts), a.weight.shape[0]
    if isinstance(a, ShortConv):
        return ops.causal_conv(x, a.weight, cache[0], *rows, a.bias, True)
    qkv = ops.causal_conv(x[:, :channels], a.weight, cache[0], *rows)
    return ops.gated_delta(qkv, x[:, channels:], cache[1], step.state_slots, step.query_starts, *a.rule)


def attend(x: Tensor, a: Attention, cache: LayerCache, step: Step, angles: Tensor | None) -> Tensor:
    qkv, (keys, values, *scales) = project(x, a.qkv), cache
    if a.source is None:
        q = _rotate_and_store(qkv, a, cache, step, angles)
    else:
        assert a.q_norm is not None and angles is not None
        q = _by_head(qkv, keys.shape[2])
        q = normalise(q.flatten(0, 1), a.q_norm).view(q.shape)
        q = ops.rope_join(q[..., :0], q, angles)
    q = q[:, 0::2] if a.is_gated else q  # the gates have been turned as if they were queries, to no effect
    ahead = step.media.ahead if step.media is not None and a.sees_ahead else None
    batch = step.block_tables, step.query_starts, step.seq_lens
    x = ops.paged_attention(q, keys, values, *batch, a.scale, a.window, a.cap, a.sinks, ahead, *scales)
    if not a.is_gated:
        return x
    return ops.apply_gate(x.view(q.shape), _by_head(qkv, q.shape[2])[:, 1 : 2 * q.shape[1] : 2], "sigmoid")


def _by_head(x: Tensor, head_dim: int) -> Tensor:
    heads: Tensor = x.unflatten(1, (x.shape[1] // head_dim, head_dim))
    return heads


def _rotate_and_store(qkv: Tensor, a: Attention, cache: LayerCache, step: Step, angles: Tensor | None) -> Tensor:
    """Returns the queries."""
    q_norm, eps, _, offset = a.q_norm or (None, 0.0, None, 0.0)
    rotation = angles, False, q_norm, None if a.k_norm is None else a.k_norm.weight, eps, offset, a.alternating
    keys, values, *scales = cache
    if a.value_eps is not None:
        qkv = ops.unit_heads(qkv, keys.shape[1], keys.shape[2], a.value_eps)
    if not scales:
        return ops.rope_cache_write(qkv, step.slot_mapping, keys, values, *rotation)
    q, k, v = ops.rope_heads(qkv, keys.shape[1], keys.shape[2], *rotation)
    ops.quantised_cache_write(k, v, step.slot_mapping, keys, values, scales[0])
    return q


def attend_to_latents(x: Tensor, a: LatentAttention, cache: Tensor, step: Step, angles: Tensor) -> Tensor:
    heads, rank, plain = a.into_latent.matrix.shape
    q = project(x if a.q_down is None else normalise(project(x, a.q_down[0]), a.q_down[1]), a.q)
    q, kv = q.unflatten(1, (heads, q.shape[1] // heads)), project(x, a.kv)
    entries = ops.rope_join(normalise(kv[:, :rank], a.kv_norm)[:, None], kv[:, None, rank:], angles, a.interleaved)
    ops.latent_cache_write(entries[:, 0], step.slot_mapping, cache)
    q = ops.rope_join(ops.routed_linear(q[..., :plain], (a.into_latent,)), q[..., plain:], angles, a.interleaved)
    keys, values = cache[:, None].mT, cache[:, None, :, :rank]
    x = ops.paged_attention(q, keys, values, step.block_tables, step.query_starts, step.seq_lens, a.scale, a.window)
    return ops.routed_linear(x.unflatten(1, (heads, rank)), (a.out_of_latent,)).flatten(1)

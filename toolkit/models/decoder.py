"""The decoder that every architecture shares, written in ops. It reads no tensor's value on the host."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

import graphswitch.ops as ops
from graphswitch.ops import collectives

from .parts import Attention, Decoder, Embedding, Head, LatentAttention, Layer, Linear, Mixture, Mlp, Norm, Rope


class Step(NamedTuple):
    """Packed tokens and their places in the cache. Prefill, a chunk and decode differ only in the lengths."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens]
    query_starts: Tensor  # [rows + 1]
    seq_lens: Tensor  # [rows]
    block_tables: Tensor  # [rows, width]
    prompt_lens: Tensor  # [rows]


class Output(NamedTuple):
    hidden: Tensor  # [tokens, hidden], after the final norm
    logits: Tensor  # [rows, vocab], in float32, of each row's last token


LayerCache = tuple[Tensor, ...]  # keys and values, with their scales if they have 8 bits; or the one latent cache


def embed(embedding: Embedding, ropes: Sequence[Rope], norm: Norm, step: Step) -> tuple[Tensor, ...]:
    """The first layer's normalised input, the residual stream, and the angles of each RoPE."""
    table, scale, position_table, own_norm, _, share = embedding
    rows = step.token_ids if share is None else collectives.own_rows(step.token_ids, share.start, share.end)
    if isinstance(table, ops.Quantised):
        residual = ops.quantised_embedding(rows, table.codes, table.scales, norm.weight.shape[0])
    else:
        positions = None if position_table is None else step.positions
        residual = ops.embedding(rows, table, positions, position_table)
    if share is not None:
        residual = collectives.take_from_owners(residual, step.token_ids, share.bounds, share.group)
    if own_norm is not None:
        residual = normalise(residual, own_norm)
    if own_norm is not None or scale != 1:
        residual = ops.rescale(residual, scale)
    return normalise(residual, norm), residual, *(_angles(rope, step) for rope in ropes)


def _angles(rope: Rope, step: Step) -> Tensor:
    if rope.stretch is None:
        return ops.rope_angles(step.positions, rope.inv_freq, rope.scale)
    return ops.stretched_rope_angles(step.positions, step.query_starts, step.prompt_lens, rope.inv_freq, *rope.stretch)


def decoder_layer(
    layer: Layer, next_norm: Norm, x: Tensor, residual: Tensor, cache: LayerCache, step: Step, angles: Tensor | None
) -> Tensor:
    """From one layer's normalised input [tokens, hidden] to the next one's. Adds to residual in place."""
    _, attention, mlp_norm, mlp, _, after_attention, after_mlp, residual_scale, group = layer
    is_partial = group is not None  # and then it stays in float32 until it is summed
    if isinstance(attention, Attention):
        x = attend(x, attention, cache, step, angles)
    else:
        assert angles is not None
        x = attend_to_latents(x, attention, cache[0], step, angles)
    x = project(x, attention.out, is_partial)
    if group is not None:
        x = collectives.sum_over_ranks(x, group)
    if after_attention is not None:
        x = normalise(x, after_attention)
    x = normalise(x, mlp_norm, residual, residual_scale)
    x = feed_forward(x, mlp, is_partial) if isinstance(mlp, Mlp) else mix(x, mlp)
    if group is not None:
        x = collectives.sum_over_ranks(x, group)
    if after_mlp is not None:
        x = normalise(x, after_mlp)
    return normalise(x, next_norm, residual, residual_scale)


def attend(x: Tensor, a: Attention, cache: LayerCache, step: Step, angles: Tensor | None) -> Tensor:
    q_norm, eps, _, offset = a.q_norm or (None, 0.0, None, 0.0)
    rotation = angles, False, q_norm, None if a.k_norm is None else a.k_norm.weight, eps, offset, a.alternating
    qkv, context = project(x, a.qkv), (step.block_tables, step.query_starts, step.seq_lens, a.scale, a.window)
    keys, values, *scales = cache
    if not scales:
        q = ops.rope_cache_write(qkv, step.slot_mapping, keys, values, *rotation)
        return ops.paged_attention(q, keys, values, *context)
    q, k, v = ops.rope_heads(qkv, keys.shape[1], keys.shape[2], *rotation)
    ops.quantised_cache_write(k, v, step.slot_mapping, keys, values, scales[0])
    return ops.quantised_attention(q, keys, values, scales[0], *context)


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


def feed_forward(x: Tensor, mlp: Mlp, float32: bool = False) -> Tensor:
    x = (ops.gated_activation if mlp.gated else ops.activation)(project(x, mlp.up), mlp.activation)
    return project(x, mlp.down, float32)


def mix(x: Tensor, m: Mixture) -> Tensor:
    gate, top_k = m.router.weight, m.router.top_k
    logits = ops.linear(x if x.dtype == gate.matrix.dtype else ops.rescale(x), (gate,), True)
    experts, weights = ops.route_experts(logits, *m.router[1:])
    routed: Any = ops.routed_linear if isinstance(m.up[0], ops.Dense) else ops.quantised_routed_linear
    y = ops.gated_activation(routed(x[:, None], m.up, experts, m.parts).flatten(0, 1), m.activation)
    y = routed(y.unflatten(0, (x.shape[0], top_k)), m.down, experts)
    return ops.combine_experts(y, weights, None if m.shared is None else feed_forward(x, m.shared))


def project(x: Tensor, linear: Linear, float32: bool = False) -> Tensor:
    weights, adapters = linear
    y = (ops.linear if isinstance(weights[0], ops.Dense) else ops.quantised_linear)(x, weights, float32)
    if adapters:
        ops.add_low_rank(y, x, adapters)
    return y


def normalise(x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    weight, eps, bias, offset = norm
    if bias is None:
        return ops.rms_norm(x, weight, eps, residual, scale, offset)
    return ops.layer_norm(x, weight, bias, eps, residual)


def logits_of(head: Head, x: Tensor, query_starts: Tensor | None) -> Tensor:
    """Of each row's last token or, without rows, of every token."""
    logits = project(x if query_starts is None else ops.last_tokens(x, query_starts), head.linear, True)
    if head.share is not None:
        logits = collectives.join_over_ranks(logits, head.share.bounds, head.share.group)
    return logits if head.scale == 1 and head.cap is None else ops.rescale(logits, head.scale, head.cap)


class Forward:
    """Runs steps through a decoder, filling the cache. A subclass may replace its three parts by compiled ones."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder

    def __call__(self, step: Step, cache: Sequence[LayerCache]) -> Output:
        if self.decoder.foreign is not None:
            return Output(*self.decoder.foreign(step, cache))
        x = self.hidden(step, cache)
        return Output(x, self.logits(x, step.query_starts))

    def hidden(
        self, step: Step, cache: Sequence[LayerCache], vectors: Tensor | None = None, taps: list[Tensor] | None = None
    ) -> Tensor:
        """The final hidden states. With `vectors`, token ids index those. `taps` gets each layer's input."""
        decoder, embedding = self.decoder, self.decoder.embedding
        if vectors is not None:
            embedding = embedding._replace(table=vectors, scale=embedding.scale if embedding.scales_given else 1.0)
        norms = [layer.attention_norm for layer in decoder.layers] + [decoder.final_norm]
        x, residual, *angles = self.run(embed, embedding, decoder.ropes, norms[0], step)
        for layer, next_norm, layer_cache in zip(decoder.layers, norms[1:], cache, strict=True):
            if taps is not None:
                taps.append(residual.to(decoder.dtype, copy=True))
            own_angles = None if layer.rope is None else angles[layer.rope]
            x = self.run(decoder_layer, layer, next_norm, x, residual, layer_cache, step, own_angles)
        hidden: Tensor = x
        return hidden

    def logits(self, x: Tensor, query_starts: Tensor | None = None) -> Tensor:
        logits: Tensor = self.run(logits_of, self.decoder.head, x, query_starts)
        return logits

    def run(self, part: Callable[..., Any], weights: Any, *args: Any) -> Any:
        return part(weights, *args)

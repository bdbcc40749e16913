"""Deliberately wrong kernels, each with a mistake that people make. Importing this registers none of them."""

from typing import Any, NamedTuple

import torch

from graphswitch import ops

ALL = []


class Wrong(NamedTuple):
    op: Any
    run: Any
    model: str | None  # the tiny model in whose logits or tokens it shows, if there is one


def wrong(op, model="llama"):
    return lambda run: ALL.append(Wrong(op, run, model)) or run


@wrong(ops.linear)
def drops_the_tail_of_the_sum(x, weights, float32):
    return ops.linear.definition(x[:, :-1], [ops.Dense(w.matrix[:, :-1], w.bias) for w in weights], float32)


@wrong(ops.linear, "bf16 llama")
def accumulates_in_the_models_dtype(x, weights, float32):
    total = 0
    for start in range(0, x.shape[1], 16):
        parts = [ops.Dense(w.matrix[:, start : start + 16], None if start else w.bias) for w in weights]
        total = total + ops.linear.definition(x[:, start : start + 16], parts)
    return total.float() if float32 else total


@wrong(ops.linear, "gpt2")
def ignores_the_weights_strides(x, weights, float32):
    def flat(matrix):
        return matrix.T.reshape(matrix.shape) if matrix.stride(0) == 1 else matrix

    return ops.linear.definition(x, [ops.Dense(flat(w.matrix), w.bias) for w in weights], float32)


@wrong(ops.linear, "gpt2")
def forgets_the_bias(x, weights, float32):
    return ops.linear.definition(x, [ops.Dense(w.matrix) for w in weights], float32)


@wrong(ops.linear, "bf16 llama")
def rounds_the_logits(x, weights, float32):
    return ops.linear.definition(x, weights).to(torch.float32 if float32 else x.dtype)


@wrong(ops.rms_norm)
def has_its_epsilon_frozen(x, weight, eps, *rest):
    return ops.rms_norm.definition(x, weight, 1e-4, *rest)


@wrong(ops.rms_norm)
def does_not_write_the_residual(x, weight, eps, residual, *rest):
    return ops.rms_norm.definition(x, weight, eps, None if residual is None else residual.clone(), *rest)


@wrong(ops.rms_norm, None)
def splits_its_sum_for_a_small_batch(x, weight, eps, residual, scale, offset):
    h = x.float() * scale if residual is None else residual.add_(x.float() * scale)
    total = sum(part.square().sum(1, keepdim=True) for part in h.contiguous().chunk(4 if len(x) < 3 else 1, dim=1))
    return (h * torch.rsqrt(total / h.shape[1] + eps) * (weight.float() + offset)).to(weight.dtype)


@wrong(ops.layer_norm, "gpt2")
def uses_the_unbiased_variance(x, weight, bias, eps, residual):
    h = x.float() if residual is None else residual.add_(x)
    variance = (h - h.mean(1, keepdim=True)).square().sum(1, keepdim=True) / (h.shape[1] - 1)
    return ((h - h.mean(1, keepdim=True)) * torch.rsqrt(variance + eps) * weight + bias).to(weight.dtype)


@wrong(ops.activation, "gpt2")
def takes_one_gelu_for_the_other(x, kind):
    return ops.activation.definition(x, "gelu" if kind == "gelu_tanh" else kind)


@wrong(ops.gated_activation)
def swaps_gate_and_up(x, kind):
    return ops.gated_activation.definition(x.roll(x.shape[1] // 2, 1), kind)


@wrong(ops.gated_activation)
def leaves_the_last_element_unwritten(x, kind):
    out = ops.gated_activation.definition(x, kind)
    out[:, -1] = 0
    return out


@wrong(ops.gated_activation)
def uses_its_input_as_scratch(x, kind):
    out = ops.gated_activation.definition(x, kind)
    x[:1, :1] = 0
    return out


@wrong(ops.embedding, "gpt2")
def has_positions_off_by_one(token_ids, table, positions, position_table):
    return ops.embedding.definition(token_ids, table, None if positions is None else positions - 1, position_table)


@wrong(ops.rope_angles)
def computes_angles_in_bfloat16(positions, inv_freq, scale):
    return ops.rope_angles.definition(positions, inv_freq.bfloat16(), scale)


@wrong(ops.rope_cache_write)
def pairs_the_wrong_dims(qkv, slots, keys, values, angles, interleaved, *rest):
    return ops.rope_cache_write.definition(qkv, slots, keys, values, angles, not interleaved, *rest)


@wrong(ops.rope_cache_write, "replayed llama")
def lets_a_padding_row_write(qkv, slots, *rest):
    return ops.rope_cache_write.definition(qkv, slots.clamp(min=0), *rest)


@wrong(ops.paged_attention)
def has_its_mask_off_by_one(q, keys, values, tables, starts, seq_lens, *rest):
    return ops.paged_attention.definition(q, keys, values, tables, starts, seq_lens - 1, *rest)


@wrong(ops.paged_attention)
def maps_heads_to_kv_heads_in_turn(q, keys, values, *rest):
    order = torch.arange(q.shape[1]).view(-1, keys.shape[1]).T.flatten()
    out = ops.paged_attention.definition(q[:, order], keys, values, *rest)
    return out.unflatten(1, (q.shape[1], -1))[:, order.argsort()].flatten(1)


@wrong(ops.paged_attention)
def takes_blocks_to_be_in_order(q, keys, values, tables, *rest):
    return ops.paged_attention.definition(q, keys, values, tables.where(tables < 0, tables[:, :1]), *rest)


@wrong(ops.pack_tokens)
def restarts_positions_in_each_chunk(history, computed, *rest):
    token_ids, positions, *others = ops.pack_tokens.definition(history, computed, *rest)
    return token_ids, (positions - computed.max()).clamp(min=0), *others


@wrong(ops.last_tokens)
def picks_the_first_token(x, starts):
    return torch.cat([x, x.new_zeros(1, x.shape[1])])[starts[:-1].where(starts.diff() > 0, len(x))]


@wrong(ops.apply_penalties)
def counts_the_padding_too(logits, history, lengths, *rest):
    return ops.apply_penalties.definition(
        logits, history.clamp(min=0), torch.full_like(lengths, history.shape[1]), *rest
    )


@wrong(ops.filter_logits)
def keeps_one_token_too_many(logits, temperature, top_k, *rest):
    return ops.filter_logits.definition(logits, temperature, top_k + (top_k > 0), *rest)


@wrong(ops.sample_tokens)
def draws_the_same_noise_at_every_step(scores, temperature, seeds, positions):
    return ops.sample_tokens.definition(scores, temperature, seeds, torch.zeros_like(positions))


@wrong(ops.update_state, None)
def sees_only_the_first_end_token(*values):
    ops.update_state.definition(*values[:-2], values[-2][:, :1], values[-1])

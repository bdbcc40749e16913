"""The decoder that every architecture shares, written in ops. It reads no tensor's value on the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from graphswitch import ops
from graphswitch.ops import Dense


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    bias: Tensor | None = None  # a layer norm has one; an RMS norm does not


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: tuple[Dense, ...]
    scale: float
    attention_out: tuple[Dense, ...]
    mlp_norm: Norm
    up: tuple[Dense, ...]  # gate and up, if gated
    activation: str
    gated: bool
    down: tuple[Dense, ...]


class Rope(NamedTuple):
    inv_freq: Tensor
    scale: float


class Decoder(NamedTuple):
    """References to a model's weights, and the few numbers that say how to use them."""

    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: tuple[Dense, ...]
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    position_table: Tensor | None = None


class Step(NamedTuple):
    """Packed tokens and their places in the cache. Prefill, a chunk and decode differ only in the lengths."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens]
    query_starts: Tensor  # [rows + 1]
    seq_lens: Tensor  # [rows]
    block_tables: Tensor  # [rows, width]


class Output(NamedTuple):
    hidden: Tensor  # [tokens, hidden], after the final norm
    logits: Tensor  # [rows, vocab], in float32, of each row's last token


LayerCache = tuple[Tensor, Tensor]  # keys and values


def embed(
    table: Tensor, token_ids: Tensor, positions: Tensor, position_table: Tensor | None, rope: Rope | None, norm: Norm
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The first layer's normalised input, the residual stream, and the rotary angles."""
    residual = ops.embedding(token_ids, table, None if position_table is None else positions, position_table)
    return normalise(residual, norm, None), residual, None if rope is None else ops.rope_angles(positions, *rope)


def decoder_layer(
    layer: Layer,
    next_norm: Norm,
    x: Tensor,
    residual: Tensor,
    cache: LayerCache,
    step: Step,
    angles: Tensor | None,
) -> Tensor:
    """From one layer's normalised input [tokens, hidden] to the next one's. Adds to residual in place."""
    keys, values = cache
    q = ops.rope_cache_write(ops.linear(x, layer.qkv), step.slot_mapping, keys, values, angles)
    x = ops.paged_attention(q, keys, values, step.block_tables, step.query_starts, step.seq_lens, layer.scale)
    x = normalise(ops.linear(x, layer.attention_out), layer.mlp_norm, residual)
    x = (ops.gated_activation if layer.gated else ops.activation)(ops.linear(x, layer.up), layer.activation)
    return normalise(ops.linear(x, layer.down), next_norm, residual)


def normalise(x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    if norm.bias is None:
        return ops.rms_norm(x, norm.weight, norm.eps, residual)
    return ops.layer_norm(x, norm.weight, norm.bias, norm.eps, residual)


def project(head: tuple[Dense, ...], x: Tensor, query_starts: Tensor) -> Tensor:
    return ops.linear(ops.last_tokens(x, query_starts), head, True)


class Parts(NamedTuple):
    """What `forward` is made of, plain or compiled. Each takes its weights first."""

    embed: Callable[..., tuple[Tensor, Tensor, Tensor | None]] = embed
    layer: Callable[..., Tensor] = decoder_layer
    project: Callable[..., Tensor] = project


_PLAIN = Parts()


def forward(decoder: Decoder, step: Step, cache: Sequence[LayerCache], parts: Parts = _PLAIN) -> Output:
    """Run a step through the model, filling the cache."""
    norms = [layer.attention_norm for layer in decoder.layers] + [decoder.final_norm]
    x, residual, angles = parts.embed(
        decoder.embedding, step.token_ids, step.positions, decoder.position_table, decoder.rope, norms[0]
    )
    for layer, next_norm, layer_cache in zip(decoder.layers, norms[1:], cache, strict=True):
        x = parts.layer(layer, next_norm, x, residual, layer_cache, step, angles)
    return Output(x, parts.project(decoder.head, x, step.query_starts))

"""An encoder's layers, and their forward pass over packed tokens."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.forward.projections import project
from graphswitch.models.parts import Linear, Mlp, Norm


class EncoderLayer(NamedTuple):
    """Attention and an MLP. Each is followed by a layer norm of the residual stream, which the next part reads."""

    qkv: Linear
    out: Linear
    heads: int
    scale: float
    after_attention: Norm
    mlp: Mlp
    after_mlp: Norm
    is_post_norm: bool = True  # a norm's result also replaces the residual stream
    kind: str = ""  # layers of one kind share their `Positions`


class Positions(NamedTuple):
    """What attention knows of where tokens are."""

    bias: Tensor | None = None  # of `packed_attention`
    angles: Tensor | None = None  # RoPE's, for each token


class Rows(NamedTuple):
    """The arguments of `packed_attention` that divide tokens into rows."""

    query_starts: Tensor
    spans: Tensor


def encode(
    x: Tensor,
    layers: tuple[EncoderLayer, ...],
    rows: Rows,
    positions: dict[str, Positions],
    first_only: bool = False,
    hidden_states: list[Tensor] | None = None,
) -> Tensor:
    """The last hidden states for the embeddings x [tokens, hidden], which are overwritten.

    Args:
        first_only: only each row's first token is wanted, so the last layer takes just keys and values from the others.
        hidden_states: gets the residual stream after each layer but the last.
    """
    residual = x.float()
    for index, layer in enumerate(layers, 1):
        bias, angles = positions.get(layer.kind, Positions())
        q, keys, values = _heads(_project(x, layer.qkv), layer.heads, angles)
        if first_only and index == len(layers):
            firsts = rows.query_starts[:-1]
            q, residual = q[firsts], residual[firsts]
            rows = rows._replace(query_starts=torch.arange(len(firsts) + 1, device="cpu"))
        attended = ops.packed_attention(q, keys, values, *rows, layer.scale, bias)
        x, residual = _add_and_normalise(_project(attended, layer.out), residual, layer, layer.after_attention)
        activate = ops.gated_activation if layer.mlp.gated else ops.activation
        x = _project(activate(_project(x, layer.mlp.up), layer.mlp.activation), layer.mlp.down)
        x, residual = _add_and_normalise(x, residual, layer, layer.after_mlp)
        if hidden_states is not None and index < len(layers):
            hidden_states.append(residual.to(x.dtype, copy=True))
    return x


def _project(x: Tensor, linear: Linear) -> Tensor:
    return project(x, linear, None, dense=ops.bulk_linear)


def _heads(qkv: Tensor, heads: int, angles: Tensor | None) -> tuple[Tensor, ...]:
    head_dim = qkv.shape[1] // (3 * heads)
    if angles is None:
        return qkv.view(-1, 3, heads, head_dim).unbind(1)
    return ops.rope_heads(qkv, heads, head_dim, angles)


def _add_and_normalise(y: Tensor, residual: Tensor, layer: EncoderLayer, norm: Norm) -> tuple[Tensor, Tensor]:
    bias = _zeros(len(norm.weight), norm.weight.dtype) if norm.bias is None else norm.bias
    x = ops.layer_norm(y, norm.weight, bias, norm.eps, residual)
    return x, x.float() if layer.is_post_norm else residual


@lru_cache(16)
def _zeros(size: int, dtype: torch.dtype) -> Tensor:
    with outside_inference_mode():
        return torch.zeros(size, dtype=dtype, device="cpu")

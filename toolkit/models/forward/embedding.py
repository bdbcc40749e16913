"""From a step's tokens to the first layer's input."""

from collections.abc import Sequence

import torch
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.parts import Embedding, NoNorm, Norm, PerLayerEmbedding, Rope
from graphswitch.models.step import Step
from graphswitch.ops import collectives
from graphswitch.ops.scaling import DTYPE_NAMES

from .projections import normalise, project


def embed(
    embedding: Embedding, ropes: Sequence[Rope], norm: Norm | NoNorm, width: int, step: Step
) -> tuple[Tensor, ...]:
    """The first layer's normalised input, the residual stream, and the angles of each RoPE."""
    residual = _look_up(embedding, width, step)
    if step.media is not None:
        residual[step.media.places] = step.media.vectors[:, 0].float()
    return normalise(residual, norm), residual, *(_angles(rope, step) for rope in ropes)


def embed_per_layer(per_layer: PerLayerEmbedding, residual: Tensor, step: Step) -> Tensor:
    """As [tokens, layers, width]. It is never compiled, since Inductor cannot reshape across a dynamic dim."""
    dtype, width = DTYPE_NAMES[per_layer.norm.weight.dtype], per_layer.norm.weight.shape[0]
    x = project(ops.update_residual(residual, dtype), per_layer.projection, step)  # [tokens, layers * width]
    shape = x.shape[0], x.shape[1] // width, width
    projected = normalise(x.view(shape).flatten(0, 1), per_layer.norm, None, per_layer.scale).view(x.shape)
    looked_up = _look_up(per_layer.embedding, x.shape[1], step)
    return ops.update_residual(looked_up, dtype, projected).view(shape)


def _look_up(embedding: Embedding, width: int, step: Step) -> Tensor:
    table, shard, ids = embedding.table, embedding.share, step.token_ids
    for old, new in embedding.replaced:
        ids = ops.replace_token(ids, old, new)
    rows = ids if shard is None else collectives.own_rows(ids, shard.start, shard.end)
    if isinstance(table, ops.Quantised):
        x = ops.quantised_embedding(rows, table.codes, table.scales, width, table.steps, table.span, table.levels)
    elif embedding.position_table is None:
        x = ops.embedding(rows, table)
    else:
        x = ops.embedding(rows, table, step.positions, embedding.position_table)
    if shard is not None:
        x = collectives.take_from_owners(x, ids, shard.bounds, shard.group)
    if embedding.norm is not None:
        return ops.rescale(normalise(x, embedding.norm), embedding.scale)  # which also gives float32 again
    return x if embedding.scale == 1 else ops.rescale(x, embedding.scale)


def _angles(rope: Rope, step: Step) -> Tensor:
    positions, starts, lengths = step.positions, step.query_starts, step.prompt_lens
    if rope.stretch is not None:
        return ops.stretched_rope_angles(positions, starts, lengths, rope.inv_freq, *rope.stretch)
    if rope.long is not None:
        return ops.long_rope_angles(
            positions, starts, lengths, rope.inv_freq, rope.long.inv_freq, rope.long.trained, rope.scale
        )
    if step.media is None or step.media.coordinates is None:
        return ops.rope_angles(positions, rope.inv_freq, rope.scale)
    # Multimodal RoPE: each pair takes its angle from one axis, of time, row and column.
    by_axis = torch.stack([ops.rope_angles(axis, rope.inv_freq, rope.scale) for axis in step.media.coordinates])
    return by_axis.gather(0, positions.new_tensor(rope.axes).expand_as(by_axis[:1]))[0]

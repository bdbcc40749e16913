"""Works out a decoder's `ModelSpec`."""

import math

import torch

from .parts import Attention, CacheShape, Decoder, DeltaNet, Entry, Layer, LayerShape, ShortConv
from .protocol import ModelSpec


def spec_of(decoder: Decoder) -> ModelSpec:
    heads = decoder.cache._replace(layers=1)
    position_table = decoder.embedding.position_table
    scalings = [scaling for rope in decoder.ropes if (scaling := rope.stretch or rope.long)]
    recomputing = [rope.long for rope in decoder.ropes if rope.long and rope.long.recomputes]
    return ModelSpec(
        device=decoder.device,
        dtype=decoder.dtype,
        vocab=decoder.vocab,
        layers=tuple(_shape_of(layer, heads, decoder.context) for layer in decoder.layers),
        context=decoder.context,
        is_built_in=True,
        is_sharded=any(layer.group is not None for layer in decoder.layers),
        max_positions=None if position_table is None else len(position_table),
        rope_scales_from=min((scaling.trained for scaling in scalings), default=None),
        recomputes_past=recomputing[0].trained if recomputing else None,
        has_dynamic_rope=any(rope.stretch for rope in decoder.ropes),
        has_multimodal_rope=any(rope.axes for rope in decoder.ropes),
    )


def _shape_of(layer: Layer, heads: CacheShape, context: int | None) -> LayerShape:
    mixer = layer.attention
    if isinstance(mixer, ShortConv | DeltaNet):
        channels, taps = mixer.weight.shape
        states: list[Entry] = [((taps, channels), mixer.weight.dtype)]
        if isinstance(mixer, DeltaNet):
            states.append(((len(mixer.rule.log_rate), mixer.key_dim, len(mixer.rule.norm)), torch.float32))
        return LayerShape("states", states=tuple(states))
    if isinstance(mixer, Attention) and mixer.source is not None:
        return LayerShape(group=None)
    if isinstance(mixer, Attention) and mixer.sizes is not None:
        kv_heads, head_dim = mixer.sizes
        heads = heads._replace(kv_heads=kv_heads, head_dim=head_dim)
    if 0 < mixer.window < (context or math.inf):
        return LayerShape("windows", heads, mixer.window)
    return LayerShape("blocks", heads)

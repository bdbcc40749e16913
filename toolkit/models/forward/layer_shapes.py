"""What each layer of a decoder keeps between steps."""

import math
from typing import Literal, NamedTuple

import torch

from graphswitch.models.parts import Attention, CacheShape, Decoder, DeltaNet, Layer, ShortConv

Entry = tuple[tuple[int, ...], torch.dtype]
Group = Literal["blocks", "windows", "states"]


class LayerShape(NamedTuple):
    """The layers of a group are allocated together. One with no group reads another's cache."""

    group: Group | None
    heads: CacheShape | None = None
    window: int = 0
    states: tuple[Entry, ...] = ()

    def entries(self, block_size: int, dtype: torch.dtype) -> list[Entry]:
        """The shape and dtype that each of its tensors has for one block, or for one sequence's state."""
        return list(self.states) if self.heads is None else self.heads.of_block(block_size, dtype)


def layer_shapes(decoder: Decoder) -> list[LayerShape]:
    heads = decoder.cache._replace(layers=1)
    if decoder.foreign is not None:
        return [LayerShape("blocks", heads)] * decoder.cache.layers
    return [_shape_of(layer, heads, decoder.context) for layer in decoder.layers]


def entry_bytes(decoder: Decoder, block_size: int, *groups: Group) -> int:
    """Of one block or one state, over the layers of those groups."""
    shapes = (shape for shape in layer_shapes(decoder) if shape.group in groups)
    entries = (entry for shape in shapes for entry in shape.entries(block_size, decoder.dtype))
    return sum(math.prod(size) * dtype.itemsize for size, dtype in entries)


def _shape_of(layer: Layer, heads: CacheShape, context: int | None) -> LayerShape:
    a = layer.attention
    if isinstance(a, ShortConv | DeltaNet):
        states: list[Entry] = [((a.weight.shape[1], a.weight.shape[0]), a.weight.dtype)]
        if isinstance(a, DeltaNet):
            states.append(((len(a.rule.log_rate), a.key_dim, len(a.rule.norm)), torch.float32))
        return LayerShape("states", states=tuple(states))
    if isinstance(a, Attention) and a.source is not None:
        return LayerShape(None)
    if isinstance(a, Attention) and a.sizes is not None:
        heads = heads._replace(kv_heads=a.sizes[0], head_dim=a.sizes[1])
    if 0 < a.window < (context or math.inf):
        return LayerShape("windows", heads, a.window)
    return LayerShape("blocks", heads)

"""The paged keys and values of one model."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from graphswitch.graphs.cuda import Turns
from graphswitch.models.decoder import LayerCache
from graphswitch.models.parts import Decoder
from graphswitch.ops.quantised_cache import rounded_heads

from .blocks import BlockPool
from .request import FOREVER

BLOCK_SIZE = 32
_LEAST_TOKENS = 4096  # growth drops the captured steps, and pages that are never touched cost nothing


def block_bytes(decoder: Decoder, block_size: int) -> int:
    tensors = decoder.cache.of_block(block_size, decoder.dtype)
    return decoder.cache.layers * sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)


class KVCache:
    """Storage for a pool of blocks. It holds nothing derived from the weights once its blocks are released."""

    def __init__(self, decoder: Decoder, block_size: int = BLOCK_SIZE, limit: int = FOREVER) -> None:
        self.pool = BlockPool(limit)
        self.block_size = block_size
        self.least_blocks = min(max(_LEAST_TOKENS // block_size, 1), limit)
        self.version = object()  # replaced whenever the tensors move
        self.shape, self.dtype, self.device = decoder.cache, decoder.dtype, decoder.device
        self._blocks = 0  # that every layer has room for
        self._lock = threading.RLock()
        self._turn: Callable[[], Any] = Turns(self.device).take if self.device.type == "cuda" else nullcontext
        tensors = self.shape.of_block(block_size, self.dtype)
        empty = tuple(torch.empty(0, *shape, dtype=dtype, device=self.device) for shape, dtype in tensors)
        self._layers: list[LayerCache] = [empty] * self.shape.layers

    def suits(self, decoder: Decoder) -> bool:
        return (self.shape, self.dtype, self.device) == (decoder.cache, decoder.dtype, decoder.device)

    def can_be_read_by(self, decoder: Decoder) -> bool:
        """Whether `read` gives what that decoder's cache takes, which may be quantised or not."""
        return self.suits(decoder._replace(cache=decoder.cache._replace(is_quantised=self.shape.is_quantised)))

    @contextmanager
    def locked(self) -> Iterator[Sequence[LayerCache]]:
        """Each layer's tensors, grown to hold the whole pool. They do not move until the block ends."""
        with self._lock, self._turn():
            capacity = max(self.pool.capacity, self.least_blocks)
            if self._blocks < capacity:
                self.version = object()
                for index, layer in enumerate(self._layers):  # one at a time, so the peak stays low
                    self._layers[index] = tuple(_grown(tensor, capacity) for tensor in layer)
                self._blocks = capacity
            yield self._layers

    def read(self, layer: int, slots: Tensor) -> list[Tensor]:
        """Copies of the keys and values, or the latents and rotary keys, as [*slots, heads, dims]."""
        with self.locked() as layers:
            parts = [view[slots // self.block_size, slots % self.block_size] for view in self._by_slot(layers[layer])]
        if self.shape.is_quantised:
            return [(codes * scales).to(self.dtype) for codes, scales in zip(parts[:2], parts[2:], strict=True)]
        return parts

    def write(self, layer: int, slots: Tensor, parts: Sequence[Tensor]) -> None:
        if self.shape.is_quantised:
            codes, scales = zip(*map(rounded_heads, parts), strict=True)
            parts = [*codes, *scales]
        with self.locked() as layers:
            for view, part in zip(self._by_slot(layers[layer]), parts, strict=True):
                view[slots // self.block_size, slots % self.block_size] = part

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """From the first of each pair to the second."""
        with self.locked() as layers:
            tensors = [tensor for layer in layers for tensor in layer]
            if tensors:
                sources, targets = ([t[pair[side]] for pair in pairs for t in tensors] for side in range(2))
                torch._foreach_copy_(targets, sources)

    def _by_slot(self, layer: LayerCache) -> Sequence[Tensor]:
        """Views [blocks, block_size, heads, dims]. Scales have one dim."""
        if self.shape.latent:
            return layer[0][:, :, None].tensor_split([self.shape.latent], dim=3)
        scales = layer[2].permute(0, 3, 1, 2).split(1, dim=3) if self.shape.is_quantised else ()
        return layer[0].permute(0, 3, 1, 2), layer[1].permute(0, 2, 1, 3), *scales


def _grown(old: Tensor, blocks: int) -> Tensor:
    with torch.inference_mode(False):  # later calls, outside inference mode, must be able to write it
        new = torch.empty(blocks, *old.shape[1:], dtype=old.dtype, device=old.device)
        new[: len(old)] = old
    if old.is_cuda:  # its memory goes back to the stream that made it, which need not be this one
        old.record_stream(torch.cuda.current_stream(old.device))
    return new

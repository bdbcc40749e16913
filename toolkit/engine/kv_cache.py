"""The paged keys and values of one model."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphswitch.graphs.cuda import Turns
from graphswitch.graphs.memory import returnable
from graphswitch.models.decoder import LayerCache
from graphswitch.models.parts import Decoder
from graphswitch.ops.quantised_cache import rounded_heads

from .block_pool import BlockPool
from .request import FOREVER

BLOCK_SIZE = 32
_LEAST_TOKENS = 4096  # growth drops the captured steps, and pages that are never touched cost nothing
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def block_bytes(decoder: Decoder, block_size: int) -> int:
    tensors = decoder.cache.of_block(block_size, decoder.dtype)
    return decoder.cache.layers * sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)


def host_memory() -> int:
    """The machine's, or the container's."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(path).read_text()))
    return memory


class KVCache:
    """Storage for a pool of blocks. It is written and resized only in its core's turn.

    Attributes:
        reserved: blocks that the user has asked for, which the idle limit neither counts nor takes away.
    """

    def __init__(self, decoder: Decoder, block_size: int = BLOCK_SIZE, limit: int = FOREVER) -> None:
        self.block_size, self.block_bytes = block_size, max(block_bytes(decoder, block_size), 1)
        self.shape, self.dtype, self.device = decoder.cache, decoder.dtype, decoder.device
        self.version = object()  # replaced whenever the tensors move
        self.reserved = self._pinned = 0
        resize = weakref.WeakMethod(self._resize)  # a cycle would keep the memory until the next collection
        self.pool = BlockPool(lambda blocks: resize()(blocks), max(_LEAST_TOKENS // block_size, 1), limit)  # type: ignore[misc]
        self._turn: Callable[[], Any] = Turns(self.device).take if self.device.type == "cuda" else nullcontext
        tensors = self.shape.of_block(block_size, self.dtype)
        empty = tuple(returnable((0, *shape), dtype, self.device) for shape, dtype in tensors)
        self._layers: list[LayerCache] = [empty] * self.shape.layers

    def reserve(self, blocks: int, for_good: bool = False) -> None:
        """From now on the pool grows only when it must, and never just to keep prefixes."""
        blocks = min(max(blocks, self.pool.least), self.pool.limit)
        self.pool.grow_to(blocks)
        self.reserved, self.pool.is_sized = max(self.reserved, blocks), True
        self._pinned = self.reserved if for_good else self._pinned

    def unreserve(self) -> None:
        self.reserved, self.pool.is_sized = self._pinned, bool(self._pinned)

    def spare_bytes(self) -> int:
        return max(self.pool.capacity - self._needed(), 0) * self.block_bytes

    def shrink(self, spare_blocks: int) -> None:
        self.pool.shrink_to(self._needed() + spare_blocks, self.copy_blocks)

    def suits(self, decoder: Decoder) -> bool:
        return (self.shape, self.dtype, self.device) == (decoder.cache, decoder.dtype, decoder.device)

    def can_be_read_by(self, decoder: Decoder) -> bool:
        """Whether `read` gives what that decoder's cache takes, which may be quantised or not."""
        return self.suits(decoder._replace(cache=decoder.cache._replace(is_quantised=self.shape.is_quantised)))

    @contextmanager
    def locked(self) -> Iterator[Sequence[LayerCache]]:
        """Each layer's tensors. On a GPU, work on them is ordered, whatever stream each thread is on."""
        with self._turn():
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
            if tensors and pairs:
                sources, targets = ([t[pair[side]] for pair in pairs for t in tensors] for side in range(2))
                torch._foreach_copy_(targets, sources)

    def _needed(self) -> int:
        """Blocks in use come with a quarter more to grow into."""
        return max(self.reserved, self.pool.in_use * 5 // 4)

    def _resize(self, blocks: int) -> None:
        """If it cannot grow, it has its old size again and raises MemoryError."""
        size, before = blocks * self.block_bytes, self.pool.capacity
        try:
            if self.device.type == "cpu" and blocks > before and size > host_memory():
                raise MemoryError
            self._move_to(blocks)
        except MemoryError:
            if blocks < before:  # the layers that could not shrink only have more room than is used
                return
            self._move_to(before)
            raise MemoryError(
                f"there is no room on {self.device} for a cache of {size / 2**30:,.1f} GiB; use fewer or shorter rows"
            ) from None

    def _move_to(self, blocks: int) -> None:
        occupied = self.pool.occupied()
        with self.locked():
            for index, layer in enumerate(self._layers):  # one at a time, so the peak stays low
                if len(layer[0]) != blocks:
                    self.version = object()
                    self._layers[index] = tuple(_resized(tensor, blocks, occupied) for tensor in layer)

    def _by_slot(self, layer: LayerCache) -> Sequence[Tensor]:
        """Views [blocks, block_size, heads, dims]. Scales have one dim."""
        if self.shape.latent:
            return layer[0][:, :, None].tensor_split([self.shape.latent], dim=3)
        scales = layer[2].permute(0, 3, 1, 2).split(1, dim=3) if self.shape.is_quantised else ()
        return layer[0].permute(0, 3, 1, 2), layer[1].permute(0, 2, 1, 3), *scales


def _resized(old: Tensor, blocks: int, occupied: int) -> Tensor:
    """Only the blocks up to the last that holds something are copied, so that the other pages stay untouched."""
    new = returnable((blocks, *old.shape[1:]), old.dtype, old.device)
    new[:occupied] = old[:occupied]
    if old.is_cuda:  # its memory goes back to the stream that made it, which need not be this one
        old.record_stream(torch.cuda.current_stream(old.device))
    return new

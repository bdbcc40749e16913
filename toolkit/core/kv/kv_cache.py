"""One model's cache: the paged keys and values, and the states of its recurrent layers."""

import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from graphswitch.core.media import Array
from graphswitch.core.request import FOREVER, Request, StateSlot
from graphswitch.models.forward.layer_shapes import Group, LayerShape, entry_bytes, layer_shapes
from graphswitch.models.parts import Decoder
from graphswitch.models.step import LayerCache
from graphswitch.ops.quantised_cache import rounded_heads

from .block_pool import BlockPool
from .state_pool import StatePool
from .storage import Storage
from .window_pool import WindowPool

BLOCK_SIZE = 32
_MIN_TOKENS = 4096  # growth drops the captured steps, and pages that are never touched cost nothing


def block_bytes(decoder: Decoder, block_size: int) -> int:
    """The most that a block takes. One that has left the sliding windows takes less."""
    return max(entry_bytes(decoder, block_size, "blocks", "windows"), 1)


class KVCache:
    """The pools, and their storage. It is written and resized only in its core's turn.

    Attributes:
        windows: the pool again, if the model has sliding windows.
    """

    def __init__(self, decoder: Decoder, block_size: int = BLOCK_SIZE, limit: int = FOREVER) -> None:
        self.block_size, self.block_bytes = block_size, block_bytes(decoder, block_size)
        self.shapes, self.dtype, self.device = layer_shapes(decoder), decoder.dtype, decoder.device
        self._storage = storage = Storage(self.shapes, block_size, self.dtype, self.device)
        self.locked = storage.locked
        # A caller's cache is read outside any turn, when its window blocks and states might be moving.
        self._moving = threading.RLock()
        self._reserved = self._pinned = 0, 0  # blocks and rows, which the idle limit neither counts nor takes away
        this = weakref.proxy(self)  # a cycle would keep the memory until the next collection
        sizes = (
            lambda count: storage.resize("blocks", count, this.pool.occupied()),
            max(_MIN_TOKENS // block_size, 1),
            limit,
        )
        window = max((shape.window for shape in self.shapes), default=0)
        self.windows = WindowPool(*sizes, partial(storage.resize, "windows"), window, block_size) if window else None
        self.pool: BlockPool = self.windows or BlockPool(*sizes)
        self.states = StatePool(partial(storage.resize, "states")) if storage.entry_bytes("states") else None

    @property
    def version(self) -> object:
        return self._storage.version

    def reserve(self, blocks: int, rows: int, for_good: bool = False) -> None:
        """From now on the pools grow only when they must, and never just to keep prefixes."""
        blocks = min(max(blocks, self.pool.least), self.pool.limit)
        self._reserved = max(self._reserved[0], blocks), max(self._reserved[1], rows)
        self._pinned = self._reserved if for_good else self._pinned
        _, windows, states = self._needed()
        self.pool.grow_to(self._reserved[0])
        self.pool.is_sized = True
        if self.windows is not None:
            self.windows.grow_windows_to(windows)
        if self.states is not None:
            self.states.grow_to(states)
            self.states.is_sized = True

    def unreserve(self) -> None:
        self._reserved = self._pinned
        self.pool.is_sized = any(self._pinned)
        if self.states is not None:
            self.states.is_sized = self.pool.is_sized

    def forget_prefixes(self) -> None:
        self.pool.forget_keys()
        if self.states is not None:
            self.states.checkpoints.clear()

    def spare_bytes(self) -> int:
        needed = zip(get_args(Group), self._needed(), strict=True)
        return sum(self._storage.bytes_past(group, count) for group, count in needed)

    def allow(self, spare: int) -> int:
        """Share out the bytes that may be idle. Returns the number of blocks among them."""
        if self.states is not None:
            self.states.soft_limit = (spare := spare // 2) // self._storage.entry_bytes("states")
        self.pool.soft_limit = spare // self.block_bytes
        return self.pool.soft_limit

    def shrink(self, spare_blocks: int) -> None:
        """With no spare blocks, no spare states are left either."""
        blocks, windows, states = self._needed()
        self.pool.shrink_to(blocks + spare_blocks, partial(self._storage.copy, "blocks"))
        with self._moving:
            if self.windows is not None:
                self.windows.shrink_windows_to(windows + spare_blocks, partial(self._storage.copy, "windows"))
            if self.states is not None:
                spare_states = self.states.soft_limit if spare_blocks else 0
                self.states.shrink_to(states + spare_states, partial(self._storage.copy, "states"))

    def suits(self, decoder: Decoder) -> bool:
        return (self.shapes, self.dtype, self.device) == (layer_shapes(decoder), decoder.dtype, decoder.device)

    def can_be_read_by(self, decoder: Decoder) -> bool:
        """Whether `read` gives what that decoder's cache takes, which may be quantised or not."""
        is_quantised = any(shape.heads.is_quantised for shape in self.shapes if shape.heads)
        return self.suits(decoder._replace(cache=decoder.cache._replace(is_quantised=is_quantised)))

    def prepare(self, request: Request, count: int) -> None:
        """Give a request the window blocks and the states for that many more tokens and its drafts."""
        start, end = request.computed, request.computed + count
        if self.windows is not None:
            self.windows.advance(request.blocks, start, end + len(request.drafts), request.keeps_windows)
        if self.states is not None:
            oldest = min(start, request.rewinds_to)
            request.states = {
                at: slot for at, slot in request.states.items() if oldest <= at <= start or at == request.forked_at
            }
            request.states |= enumerate(self.states.take(1 + len(request.drafts)), end)

    def slots_in(self, layer: int, slots: Array) -> Array:
        """The places of blocks' slots in that layer's tensors, or -1 for those that have none."""
        if self.windows is None or self.shapes[layer].group != "windows":
            return slots
        return self.window_slots(slots)

    def window_slots(self, slots: Array) -> Array:
        assert self.windows is not None
        blocks, where = np.unique(slots // self.block_size, return_inverse=True)
        windows = np.array([self.windows.window_of(block) for block in blocks.tolist()], np.int64)
        own = windows[where].reshape(slots.shape)
        return np.where(own < 0, -1, own * self.block_size + slots % self.block_size)

    def read(self, layer: int, slots: Array) -> list[Tensor]:
        """Copies of the keys and values, or the latents and rotary keys, as [*slots, heads, dims]. Slot -1 is zeros."""
        with self._moving, self.locked() as layers:
            places = torch.from_numpy(self.slots_in(layer, slots)).to(self.device)
            at = places.clamp(min=0) // self.block_size, places % self.block_size
            parts = [view[at] for view in _by_slot(self.shapes[layer], layers[layer])]
        if len(parts) > 2:
            parts = [(codes * scales).to(self.dtype) for codes, scales in zip(parts[:2], parts[2:], strict=True)]
        return [part.masked_fill((places < 0)[..., None, None], 0) for part in parts]

    def write(self, layer: int, slots: Array, parts: Sequence[Tensor]) -> None:
        with self.locked() as layers:
            views, places = _by_slot(self.shapes[layer], layers[layer]), torch.from_numpy(self.slots_in(layer, slots))
            if len(views) > 2:
                codes, scales = zip(*map(rounded_heads, parts), strict=True)
                parts = [*codes, *scales]
            kept, places = (tensor.to(self.device) for tensor in (places >= 0, places[places >= 0]))
            for view, part in zip(views, parts, strict=True):
                view[places // self.block_size, places % self.block_size] = part[kept]

    def read_states(self, layer: int, slots: Sequence[StateSlot | None]) -> list[Tensor]:
        """Copies, as [rows, ...]. None is zeros."""
        with self._moving, self.locked() as layers:
            zeros = [tensor.new_zeros(tensor.shape[1:]) for tensor in layers[layer]]
            pairs = zip(layers[layer], zeros, strict=True)
            return [torch.stack([zero if slot is None else held[slot.index] for slot in slots]) for held, zero in pairs]

    def write_states(self, layer: int, slots: Sequence[StateSlot], parts: Sequence[Tensor]) -> None:
        with self.locked() as layers:
            for tensor, part in zip(layers[layer], parts, strict=True):
                tensor[[slot.index for slot in slots]] = part.to(tensor.dtype)

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """From the first of each pair to the second."""
        self._storage.copy("blocks", pairs)
        if (windows := self.windows) is not None:
            pairs = [pair for pair in pairs if windows.window_of(pair[0]) >= 0]
            windows.cover(target for _, target in pairs)
            self._storage.copy("windows", [(windows.window_of(a), windows.window_of(b)) for a, b in pairs])

    def _needed(self) -> tuple[int, int, int]:
        """Blocks, window blocks and states. Those in use come with a quarter more to grow into."""
        (blocks, rows), windows, states = self._reserved, 0, 0
        if self.windows is not None:
            windows = max(min(blocks, rows * (self.windows.span + 1)), self.windows.windows_in_use * 5 // 4)
        if self.states is not None:  # a row reads one and writes one, and may have left a checkpoint
            states = max(3 * rows, self.states.in_use * 5 // 4)
        return max(blocks, self.pool.in_use * 5 // 4), windows, states


def _by_slot(shape: LayerShape, layer: LayerCache) -> Sequence[Tensor]:
    """Views [blocks, block_size, heads, dims]. Scales have one dim."""
    assert shape.heads is not None
    if shape.heads.latent:
        return layer[0][:, :, None].tensor_split([shape.heads.latent], dim=3)
    scales = layer[2].permute(0, 3, 1, 2).split(1, dim=3) if shape.heads.is_quantised else ()
    return layer[0].permute(0, 3, 1, 2), layer[1].permute(0, 2, 1, 3), *scales

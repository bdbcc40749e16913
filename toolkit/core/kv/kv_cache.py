"""One model's cache: the paged keys and values, and the states of its recurrent layers."""

import math
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphswitch.core.media import Array
from graphswitch.core.request import FOREVER, KVState, StateSlot
from graphswitch.models.parts import LayerShape
from graphswitch.models.protocol import ModelSpec
from graphswitch.models.step import LayerCache
from graphswitch.ops.quantised_cache import rounded_heads

from .block_outputs import BlockOutputs
from .block_pool import BlockPool
from .state_pool import StatePool
from .storage import Storage
from .window_pool import WindowPool

BLOCK_SIZE = 32
_MIN_TOKENS = 4096  # growth drops the captured steps, and pages that are never touched cost nothing


class Query(NamedTuple):
    """The tokens that a step is to compute for a sequence."""

    kv: KVState
    tokens: int
    drafts: int = 0


class _Reservation(NamedTuple):
    """What the idle limit neither counts nor takes away."""

    blocks: int = 0
    rows: int = 0


class _Needed(NamedTuple):
    blocks: int
    windows: int
    states: int


def block_bytes(spec: ModelSpec, block_size: int) -> int:
    """The most that a block takes. One that has left the sliding windows takes less."""
    paged = (layer for layer in spec.layers if layer.group in ("blocks", "windows"))
    entries = (entry for layer in paged for entry in layer.entries(block_size, spec.dtype))
    return max(sum(math.prod(shape) * dtype.itemsize for shape, dtype in entries), 1)


class KVCache:
    """The pools, and their storage. It is written and resized only in its core's turn.

    Attributes:
        windows: the pool again, if the model has sliding windows.
        hidden, logprobs, logits: of blocks that have been scored. The last two only save the output layer.
    """

    def __init__(self, spec: ModelSpec, block_size: int = BLOCK_SIZE, limit: int = FOREVER) -> None:
        self.block_size, self.block_bytes = block_size, block_bytes(spec, block_size)
        self.shapes, self.dtype, self.device = spec.layers, spec.dtype, spec.device
        self._storage = storage = Storage(self.shapes, block_size, self.dtype, self.device)
        self.locked = storage.locked
        # A caller's cache is read outside any turn, when its window blocks and states might be moving.
        self._moving = threading.RLock()
        self._reserved = self._reserved_for_good = _Reservation()
        this = weakref.proxy(self)  # a cycle would keep the memory until the next collection

        def resize_blocks(count: int) -> None:
            storage.resize("blocks", count, this.pool.occupied())

        min_blocks = max(_MIN_TOKENS // block_size, 1)
        self.windows: WindowPool | None = None
        if window := max((shape.window for shape in self.shapes), default=0):
            resize_windows = partial(storage.resize, "windows")
            self.windows = WindowPool(resize_blocks, min_blocks, limit, resize_windows, window, block_size)
        self.pool: BlockPool = self.windows or BlockPool(resize_blocks, min_blocks, limit)
        self.states = StatePool(partial(storage.resize, "states")) if storage.entry_bytes("states") else None
        self.hidden, self.logprobs, self.logits = BlockOutputs(), BlockOutputs(), BlockOutputs()

    @property
    def version(self) -> object:
        """It is replaced whenever the tensors move."""
        return self._storage.version

    def reserve(self, blocks: int, rows: int, for_good: bool = False) -> None:
        """From now on the pools grow only when they must, and never just to keep prefixes."""
        blocks = min(max(blocks, self.pool.min_capacity), self.pool.limit)
        self._reserved = _Reservation(max(self._reserved.blocks, blocks), max(self._reserved.rows, rows))
        if for_good:
            self._reserved_for_good = self._reserved
        needed = self._needed()
        self.pool.grow_to(self._reserved.blocks)
        self.pool.is_sized = True
        if self.windows is not None:
            self.windows.grow_windows_to(needed.windows)
        if self.states is not None:
            self.states.grow_to(needed.states)
            self.states.is_sized = True

    def unreserve(self) -> None:
        self._reserved = self._reserved_for_good
        self.pool.is_sized = self._reserved.blocks > 0
        if self.states is not None:
            self.states.is_sized = self.pool.is_sized

    def forget_prefixes(self) -> None:
        self.pool.forget_keys()
        for outputs in (self.hidden, self.logprobs, self.logits):
            outputs.clear()
        if self.states is not None:
            self.states.checkpoints.clear()

    def spare_bytes(self) -> int:
        """Without the logits, which take only what room is left."""
        needed, past = self._needed(), self._storage.bytes_past
        pools = past("blocks", needed.blocks) + past("windows", needed.windows) + past("states", needed.states)
        return pools + self.hidden.nbytes + self.logprobs.nbytes

    def allow(self, allowance: int) -> int:
        """Share out the bytes that may be idle, of which the pools get three quarters. Returns that in blocks."""
        self.hidden.limit, self.logprobs.limit, self.logits.limit = allowance // 12, allowance // 64, allowance // 2
        spare_bytes = allowance * 3 // 4
        if self.states is not None:
            spare_bytes //= 2
            self.states.soft_limit = spare_bytes // self._storage.entry_bytes("states")
        self.pool.soft_limit = spare_bytes // self.block_bytes
        return self.pool.soft_limit

    def shrink(self, spare_blocks: int) -> None:
        """With no spare blocks, no spare states are left either."""
        needed, copy = self._needed(), self._storage.copy
        for outputs in (self.hidden, self.logprobs):
            outputs.shrink(outputs.limit)
        self.pool.shrink_to(needed.blocks + spare_blocks, partial(copy, "blocks"))
        with self._moving:
            if self.windows is not None:
                self.windows.shrink_windows_to(needed.windows + spare_blocks, partial(copy, "windows"))
            if self.states is not None:
                spare_states = self.states.soft_limit if spare_blocks else 0
                self.states.shrink_to(needed.states + spare_states, partial(copy, "states"))

    def suits(self, spec: ModelSpec) -> bool:
        return (self.shapes, self.dtype, self.device) == (spec.layers, spec.dtype, spec.device)

    def can_be_read_by(self, spec: ModelSpec) -> bool:
        """Whether `read` gives what that model's cache takes, which may be quantised or not."""
        if (self.dtype, self.device) != (spec.dtype, spec.device):
            return False
        return self.shapes == spec.layers or _unquantised(self.shapes) == _unquantised(spec.layers)

    def prepare(self, queries: Sequence[Query]) -> None:
        """Give each sequence the window blocks and the states for its tokens and drafts. Raises MemoryError."""
        if self.windows is not None:
            for kv, tokens, drafts in queries:
                self.windows.advance(kv.blocks, kv.computed, kv.computed + tokens + drafts, kv.keeps_windows)
        if self.states is not None:
            for kv, _, _ in queries:
                needed = range(min(kv.computed, kv.rewinds_to), kv.computed + 1)
                kv.states = {at: slot for at, slot in kv.states.items() if at in needed or at == kv.forked_at}
            slots = iter(self.states.take(sum(1 + query.drafts for query in queries)))
            for kv, tokens, drafts in queries:
                for accepted in range(1 + drafts):
                    kv.states[kv.computed + tokens + accepted] = next(slots)

    def slots_in(self, layer: int, slots: Array) -> Array:
        """The places of blocks' slots in that layer's tensors, or -1 for those that have none."""
        if self.windows is None or self.shapes[layer].group != "windows":
            return slots
        return self.window_slots(slots)

    def window_slots(self, slots: Array) -> Array:
        assert self.windows is not None
        blocks, block_of_slot = np.unique(slots // self.block_size, return_inverse=True)
        windows = np.array([self.windows.window_of(block) for block in blocks.tolist()], np.int64)
        window_of_slot = windows[block_of_slot].reshape(slots.shape)
        return np.where(window_of_slot < 0, -1, window_of_slot * self.block_size + slots % self.block_size)

    def read(self, layer: int, slots: Array) -> list[Tensor]:
        """Copies of the keys and values, or the latents and rotary keys, as [*slots, heads, dims]. Slot -1 is zeros."""
        with self._moving, self.locked() as layers:
            places = torch.from_numpy(self.slots_in(layer, slots)).to(self.device)
            blocks, offsets = places.clamp(min=0) // self.block_size, places % self.block_size
            parts = [view[blocks, offsets] for view in _by_slot(self.shapes[layer], layers[layer])]
        if _is_quantised(self.shapes[layer]):
            keys, values, key_scales, value_scales = parts
            parts = [(keys * key_scales).to(self.dtype), (values * value_scales).to(self.dtype)]
        return [part.masked_fill((places < 0)[..., None, None], 0) for part in parts]

    def write(self, layer: int, slots: Array, parts: Sequence[Tensor]) -> None:
        if _is_quantised(self.shapes[layer]):
            (keys, key_scales), (values, value_scales) = map(rounded_heads, parts)
            parts = keys, values, key_scales, value_scales
        with self.locked() as layers:
            places = torch.from_numpy(self.slots_in(layer, slots))
            has_place, places = (places >= 0).to(self.device), places[places >= 0].to(self.device)
            for view, part in zip(_by_slot(self.shapes[layer], layers[layer]), parts, strict=True):
                view[places // self.block_size, places % self.block_size] = part[has_place]

    def read_states(self, layer: int, slots: Sequence[StateSlot | None]) -> list[Tensor]:
        """Copies, as [rows, ...]. None is zeros."""

        def rows_of(states: Tensor) -> Tensor:
            zeros = states.new_zeros(states.shape[1:])
            return torch.stack([zeros if slot is None else states[slot.index] for slot in slots])

        with self._moving, self.locked() as layers:
            return [rows_of(states) for states in layers[layer]]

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

    def _needed(self) -> _Needed:
        """What is reserved, or else what is in use and a quarter more to grow into."""
        reserved, windows, states = self._reserved, 0, 0
        if self.windows is not None:
            windows = min(reserved.blocks, reserved.rows * (self.windows.span + 1))
            windows = max(windows, self.windows.windows_in_use * 5 // 4)
        if self.states is not None:  # a row reads one and writes one, and may have left a checkpoint
            states = max(3 * reserved.rows, self.states.in_use * 5 // 4)
        return _Needed(max(reserved.blocks, self.pool.in_use * 5 // 4), windows, states)


def _is_quantised(shape: LayerShape) -> bool:
    return shape.heads is not None and shape.heads.is_quantised


def _unquantised(shapes: Sequence[LayerShape]) -> list[LayerShape]:
    return [shape._replace(heads=shape.heads and shape.heads._replace(is_quantised=False)) for shape in shapes]


def _by_slot(shape: LayerShape, layer: LayerCache) -> Sequence[Tensor]:
    """Views [blocks, block_size, heads, dims]. Scales have one dim."""
    assert shape.heads is not None
    if shape.heads.latent:
        return layer[0][:, :, None].tensor_split([shape.heads.latent], dim=3)
    keys, values = layer[0].permute(0, 3, 1, 2), layer[1].permute(0, 2, 1, 3)
    if not shape.heads.is_quantised:
        return keys, values
    return keys, values, *layer[2].permute(0, 3, 1, 2).split(1, dim=3)

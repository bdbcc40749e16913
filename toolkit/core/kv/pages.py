"""A padded batch's keys and values, kept in blocks between calls."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from graphswitch.core.media import Array
from graphswitch.core.request import KVState, StateSlot
from graphswitch.graphs import idle
from graphswitch.ops.runtime.integers import ceil_div

from .kv_cache import KVCache


class Pages:
    """A snapshot that never changes, so copies, crops and beams share its blocks.

    The first to append to a shared block does so in place, and any other copies that block.

    Attributes:
        mask: [rows, width]. A row's blocks hold the columns that are true, end to end.
        spare: the slot of each other column, or -1 for one that reads as zeros.
        states: each row's, for recurrent layers. A row that has had no token has None.
    """

    def __init__(
        self,
        cache: KVCache,
        mask: Array,
        blocks: Sequence[Sequence[int]],
        spare: Array | None = None,
        states: Sequence[StateSlot | None] = (),
    ) -> None:
        self.cache, self.mask, self.states = cache, mask, list(states) or [None] * len(mask)
        self.spare = np.full(mask.shape, -1) if spare is None else spare
        self.lengths: list[int] = mask.sum(1).tolist()
        self.blocks = [row[: ceil_div(n, cache.block_size)] for row, n in zip(blocks, self.lengths, strict=True)]
        held = [block for row in self.blocks for block in row]
        held += set((self.spare[self.spare >= 0] // cache.block_size).tolist())
        if len(held) > cache.pool.soft_limit:  # more than may stay idle
            weakref.finalize(self, _give_back, weakref.ref(cache), len(held)).atexit = False
        cache.pool.hold(held, self)  # last, since the newest callback is the first to be called
        self._derived: weakref.WeakValueDictionary[Hashable, Pages] = weakref.WeakValueDictionary()

    @classmethod
    def empty(cls, cache: KVCache, rows: int) -> "Pages":
        return cls(cache, np.zeros((rows, 0), bool), [[]] * rows)

    @classmethod
    def of_tensors(cls, cache: KVCache, mask: Array, layers: Sequence[Sequence[Tensor]]) -> "Pages":
        """From each layer's [rows, heads, columns, dims], or its states. A sliding layer may lack the first columns."""
        pages, shaped = cls.empty(cache, len(mask)).grown(mask), list(zip(cache.shapes, layers, strict=False))
        slots = pages.slots()
        states = [] if cache.states is None else cache.states.take(len(mask))
        if cache.windows is not None:
            columns = max(parts[0].shape[2] for shape, parts in shaped if shape.group == "windows")
            seen_slots = slots[:, -columns - 2 * cache.block_size :]  # attention may read a little before its window
            cache.windows.cover((seen_slots // cache.block_size).ravel().tolist())
        for layer, (shape, parts) in enumerate(shaped):
            if shape.group == "states":
                cache.write_states(layer, states, parts)
            elif shape.group is not None:
                whole = [torch.nn.functional.pad(part, (0, 0, mask.shape[1] - part.shape[2], 0)) for part in parts]
                cache.write(layer, slots, [part.transpose(1, 2) for part in whole])
        pages.states[: len(states)] = states
        return pages

    def kv_states(self, blocks: Sequence[Sequence[int]], keeps_windows: bool) -> list[KVState]:
        """For each row, a sequence that goes on from here in those blocks."""
        return [
            KVState(length, list(own), {} if state is None else {length: state}, keeps_windows)
            for length, own, state in zip(self.lengths, blocks, self.states, strict=True)
        ]

    def read(self, layer: int, columns: slice) -> list[Tensor]:
        """Copies, as [rows, heads, columns, dims]."""
        return [part.transpose(1, 2).contiguous() for part in self.cache.read(layer, self.slots()[:, columns])]

    def free_passed(self) -> None:
        """Free what has left the sliding windows, unless another has it too. Call it before going on from here."""
        if (windows := self.cache.windows) is not None:
            rows = zip(self.blocks, self.lengths, strict=True)
            passed = [windows.passed(blocks, length, length + 1) for blocks, length in rows]
            windows.free_passed(block for blocks in passed for block in blocks)

    def slots(self) -> Array:
        """The cache slot of each column, as [rows, columns]."""
        slots = self.spare.copy()
        for row, (blocks, length) in enumerate(zip(self.blocks, self.lengths, strict=True)):
            slots[row, self.mask[row]] = self._first_slots(blocks, length)
        return slots

    def selected(self, rows: Sequence[int]) -> "Pages":
        rows = list(rows)
        blocks, states = [self.blocks[i] for i in rows], [self.states[i] for i in rows]
        return self._once(tuple(rows), lambda: Pages(self.cache, self.mask[rows], blocks, self.spare[rows], states))

    def cropped(self, width: int) -> "Pages":
        """It has no states, which cannot be cut back."""
        return self._once(width, lambda: Pages(self.cache, self.mask[:, :width], self.blocks, self.spare[:, :width]))

    def grown(self, more: Array, written: Sequence[Sequence[int]] | None = None) -> "Pages":
        """With further columns, whose slots and states the caller is to write. `more` is their mask.

        If the real tokens are `written` already, it has each row's blocks.
        """
        pool, counts = self.cache.pool, more.sum(1).tolist()
        masked = more.size - sum(counts)
        pool.retain(block for row in written or () for block in row)
        blocks = self.writable(counts) if written is None else written
        spare_blocks = pool.allocate(ceil_div(masked, self.cache.block_size))
        try:
            spare = np.full(more.shape, -1)
            spare[~more] = self._first_slots(spare_blocks, masked)
            mask, spare = np.concatenate([self.mask, more], 1), np.concatenate([self.spare, spare], 1)
            return Pages(self.cache, mask, blocks, spare, self.states).marked(counts)
        finally:  # the new pages hold them now
            pool.release([*spare_blocks, *(block for row in blocks for block in row)])

    def writable(self, counts: Sequence[int]) -> list[list[int]]:
        """Each row's blocks, with room for that many more tokens. The caller owns them, and may append to them."""
        pool, size = self.cache.pool, self.cache.block_size
        rows, copies = [list(row) for row in self.blocks], []
        for row, length, count in zip(rows, self.lengths, counts, strict=True):
            appends_to_last = count > 0 and length % size > 0
            shared = row.pop() if appends_to_last and not pool.claim_tail(row[-1], length % size) else None
            pool.retain(row)
            row += pool.allocate(ceil_div(length + count, size) - len(row))
            if shared is not None:
                copies.append((shared, row[length // size]))
        if copies:
            self.cache.copy_blocks(copies)
        return rows

    def marked(self, counts: Iterable[int]) -> "Pages":
        """Say that those rows whose count is not 0 have just been appended to, so their last blocks end there."""
        for blocks, length, count in zip(self.blocks, self.lengths, counts, strict=True):
            if count and length % self.cache.block_size:
                self.cache.pool.mark_tail(blocks[-1], length % self.cache.block_size)
        return self

    def _first_slots(self, blocks: Sequence[int], count: int) -> Array:
        size, places = self.cache.block_size, np.arange(count)
        slots: Array = np.array(blocks, np.int64)[places // size] * size + places % size
        return slots

    def _once(self, key: Hashable, make: Callable[[], "Pages"]) -> "Pages":
        """Each layer of a cache asks in turn, and all must get the same."""
        return self._derived.get(key) or self._derived.setdefault(key, make())


def _give_back(cache_ref: "weakref.ref[KVCache]", blocks: int) -> None:
    """A large cache has died. The garbage collector calls this from anywhere, so the work gets a thread of its own."""
    if (cache := cache_ref()) is not None and cache.pool.held < blocks // 2:
        threading.Thread(target=idle.trim, name="graphswitch trim").start()

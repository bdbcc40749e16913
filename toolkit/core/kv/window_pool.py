"""A block pool for a model with sliding windows, whose layers need only each sequence's last blocks."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from graphswitch.ops.runtime.integers import ceil_div

from .block_pool import BlockPool

Copy = Callable[[list[tuple[int, int]]], None]


class WindowPool(BlockPool):
    """The windowed layers keep their part of a block in a *window block*, which goes once the window has passed it.

    So sharing, copy on write and the prefix cache's keys all follow the block. All this is done in a core's turn.

    Attributes:
        chunk: the most tokens of a prompt in a step. A sequence keeps a window and that many more.
        changes: counts up whenever a table may have changed.
    """

    def __init__(
        self,
        resize: Callable[[int], None],
        min_capacity: int,
        limit: int,
        resize_windows: Callable[[int, int], None],
        window: int,
        block_size: int,
    ) -> None:
        super().__init__(resize, min_capacity, limit)
        self.chunk = self.changes = self.window_capacity = 0
        self._resize_windows, self._window, self._block_size = resize_windows, window, block_size
        self._window_of: dict[int, int] = {}
        self._free_windows: list[int] = []  # a heap
        self._pinned: set[bytes] = set()

    @property
    def span(self) -> int:
        """The window blocks that a sequence keeps."""
        return ceil_div(self._window + self.chunk, self._block_size)

    @property
    def windows_in_use(self) -> int:
        with self._lock:
            self._release_dead()
            return sum(self._ref_counts[block] > 0 for block in self._window_of.copy() if block < self.capacity)

    def window_of(self, block: int) -> int:
        return self._window_of.get(block, -1)

    def table(self, blocks: Sequence[int]) -> list[int]:
        """Attention may read what it does not see, so a block that has no window block names the oldest that has."""
        oldest = next((self._window_of[block] for block in blocks if block in self._window_of), -1)
        return [self._window_of.get(block, oldest) for block in blocks]

    def advance(self, blocks: Sequence[int], start: int, end: int, keeps_all: bool) -> None:
        """Make ready for a sequence to compute its tokens from `start` to `end`. Raises MemoryError."""
        written = blocks[start // self._block_size : ceil_div(end, self._block_size)]
        if not all(block in self._window_of for block in written):
            if not keeps_all:
                self.free_passed(self.passed(blocks, start, end))
            self.cover(written)

    def passed(self, blocks: Sequence[int], start: int, end: int) -> Sequence[int]:
        """The blocks that those tokens do not see, and that are outside the span which the sequence keeps."""
        first_kept = min(self._first_seen(start), ceil_div(end, self._block_size) - self.span)
        return blocks[: max(first_kept, 0)]

    def free_passed(self, passed: Iterable[int]) -> None:
        """Free the window block of each block that all of its owners have passed. Each owner lists it once."""
        self._release_dead()
        for block, owners in Counter(block for block in passed if block in self._window_of).items():
            if self._ref_counts[block] <= owners and self._keys.get(block) not in self._pinned:
                self._drop(block)

    def cover(self, blocks: Iterable[int]) -> None:
        """Give each a window block, if it has none. Raises MemoryError."""
        missing = [block for block in dict.fromkeys(blocks) if block not in self._window_of]
        if len(missing) > len(self._free_windows):
            self._sweep()
        if self.is_sized:
            for block in list(self._evictable):
                if len(missing) > len(self._free_windows):
                    self._drop(block)
        if (short := len(missing) - len(self._free_windows)) > 0:
            capacity = self.window_capacity
            if capacity < self.span:
                ample = min(max(2 * capacity, self.min_capacity), self.span)
            else:
                ample = capacity + max(capacity // 2, self.span)
            self.grow_windows_to(max(capacity + short, min(ample, self.capacity)))
        for block in missing:
            self.changes += 1
            self._window_of[block] = heapq.heappop(self._free_windows)

    def grow_windows_to(self, capacity: int) -> None:
        if capacity > self.window_capacity:
            self._resize_windows(capacity, max(self._window_of.values(), default=-1) + 1)
            self.window_capacity = capacity
            self._list_free()

    def shrink_windows_to(self, capacity: int, copy: Copy) -> None:
        """No further than those that blocks in use or with a key have."""
        self._sweep()
        if (capacity := max(capacity, len(self._window_of))) < self.window_capacity:
            moves = {each: heapq.heappop(self._free_windows) for each in self._window_of.values() if each >= capacity}
            copy(list(moves.items()))
            self.changes += 1
            self._window_of = {block: moves.get(each, each) for block, each in self._window_of.items()}
            self.window_capacity = capacity
            self._list_free()
            self._resize_windows(capacity, capacity)

    def can_resume(self, blocks: Sequence[int], count: int, keeps_all: bool) -> bool:
        """Whether a sequence can go on after the first `count` of these full blocks."""
        first = 0 if keeps_all else max(self._first_seen(count * self._block_size), 0)
        return all(block in self._window_of for block in blocks[first:count])

    def pin(self, keys: Sequence[bytes]) -> None:
        """Requests part after the blocks with these keys, so the window that ends there stays as long as they do."""
        self._pinned.update(keys[max(self._first_seen(len(keys) * self._block_size), 0) :])

    def allocate(self, count: int) -> list[int]:
        blocks = super().allocate(count)
        for block in blocks:
            self._drop(block)
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """The block takes the key from an older one that has lost its window block."""
        with self._lock:
            if (old := self._by_key.get(key)) is not None and old not in self._window_of and block in self._window_of:
                del self._by_key[self._keys.pop(old)]
                if old in self._evictable:
                    del self._evictable[old]
                    heapq.heappush(self._free, old)
            super().publish(block, key)

    def shrink_to(self, capacity: int, copy: Copy) -> None:
        def move(pairs: list[tuple[int, int]]) -> None:
            copy(pairs)
            for source, target in pairs:
                self._drop(target)
                if source in self._window_of:
                    self._window_of[target] = self._window_of.pop(source)

        super().shrink_to(capacity, move)

    def recount(self, owned: Iterable[Sequence[int]]) -> None:
        super().recount(owned)
        self._list_free()

    def _first_seen(self, position: int) -> int:
        """The first block that a token needs. The full block before its own is among those, for `table`."""
        return min((position - self._window + 1) // self._block_size, position // self._block_size - 1)

    def _drop(self, block: int) -> None:
        if block in self._window_of:
            self.changes += 1
            heapq.heappush(self._free_windows, self._window_of.pop(block))

    def _sweep(self) -> None:
        """Free the window blocks of blocks that have neither an owner nor a key."""
        self._release_dead()
        self._pinned &= self._by_key.keys()
        for block in list(self._window_of):
            if block >= self.capacity or not (self._ref_counts[block] or block in self._keys):
                self._drop(block)

    def _list_free(self) -> None:
        self._free_windows = sorted(set(range(self.window_capacity)) - set(self._window_of.values()))

"""Which blocks of the cache are in use, and by how many owners."""

import threading
from collections import deque
from collections.abc import Iterable


class BlockPool:
    """Reference-counted block numbers. When too few are free, the pool at least doubles."""

    def __init__(self) -> None:
        self._owners: list[int] = []
        self._free: list[int] = []
        self._released: deque[int] = deque()
        self._lock = threading.Lock()

    @property
    def capacity(self) -> int:
        return len(self._owners)

    @property
    def in_use(self) -> int:
        with self._lock:
            self._settle()
            return self.capacity - len(self._free)

    def allocate(self, count: int) -> list[int]:
        with self._lock:
            self._settle()
            if count > len(self._free):
                added = max(count - len(self._free), self.capacity)
                # Handed out last, so that pages which were never touched stay out of memory.
                self._free[:0] = reversed(range(self.capacity, self.capacity + added))
                self._owners += [0] * added
            blocks = [self._free.pop() for _ in range(count)]
            for block in blocks:
                self._owners[block] = 1
            return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        with self._lock:
            for block in blocks:
                self._owners[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Takes no lock, because the garbage collector may call it from anywhere."""
        self._released.extend(blocks)

    def _settle(self) -> None:
        while self._released:
            block = self._released.pop()
            self._owners[block] -= 1
            if self._owners[block] == 0:
                self._free.append(block)

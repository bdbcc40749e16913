"""Which blocks of the cache are in use, by how many owners, and what the idle ones still hold."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable

from .request import FOREVER


class BlockPool:
    """Reference-counted block numbers. When too few are free, the pool at least doubles, up to its limit.

    A block that has been given a key can be found by it, even after its last owner has gone, until it is needed again.
    """

    def __init__(self, limit: int = FOREVER) -> None:
        self.limit = limit
        self._owners: list[int] = []
        self._free: list[int] = []
        self._kept: OrderedDict[int, None] = OrderedDict()  # with a key and no owner, least recently used first
        self._keys: dict[int, bytes] = {}
        self._by_key: dict[bytes, int] = {}
        self._tails: dict[int, int] = {}  # how many slots are written, in blocks that someone may append to
        self._released: deque[int] = deque()
        self._lock = threading.Lock()

    @property
    def capacity(self) -> int:
        return len(self._owners)

    @property
    def in_use(self) -> int:
        with self._lock:
            self._settle()
            return self.capacity - len(self._free) - len(self._kept)

    @property
    def available(self) -> int:
        return self.limit - self.in_use

    def allocate(self, count: int) -> list[int]:
        with self._lock:
            self._settle()
            if (missing := count - len(self._free) - len(self._kept)) > 0:
                if missing > self.limit - self.capacity:
                    raise MemoryError(f"{count:,} more cache blocks are needed, but the limit is {self.limit:,} in all")
                added = min(max(missing, self.capacity), self.limit - self.capacity)
                # Handed out last, so that pages which were never touched stay out of memory.
                self._free[:0] = reversed(range(self.capacity, self.capacity + added))
                self._owners += [0] * added
            blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
            for block in blocks:
                self._owners[block] = 1
            return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        with self._lock:
            for block in blocks:
                self._owners[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Takes no lock, because the garbage collector may call it from anywhere. The last are the first reused."""
        self._released.extend(reversed(list(blocks)))

    def publish(self, block: int, key: bytes) -> None:
        """Say what a full block holds. Nobody may write it again."""
        with self._lock:
            if self._by_key.setdefault(key, block) == block:
                self._keys[block] = key

    def claim(self, key: bytes) -> int | None:
        """Become an owner of the block with this key, if there is one."""
        with self._lock:
            self._settle()
            if (block := self._by_key.get(key)) is not None:
                self._kept.pop(block, None)
                self._owners[block] += 1
            return block

    def mark_tail(self, block: int, filled: int) -> None:
        """Say that a block is written up to here, so that one owner may `claim_tail` and append in place."""
        with self._lock:
            self._tails[block] = filled

    def claim_tail(self, block: int, filled: int) -> bool:
        """Whether the caller may append to a shared block: it ends there, and nobody else has been told so."""
        with self._lock:
            return self._tails.get(block) == filled and bool(self._tails.pop(block))

    def forget_keys(self) -> None:
        with self._lock:
            self._free += self._kept
            for mapping in (self._kept, self._keys, self._by_key):
                mapping.clear()

    def _evict(self) -> int:
        block, _ = self._kept.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block

    def _settle(self) -> None:
        """Under the lock, carry out the releases that have been queued."""
        while self._released:
            block = self._released.popleft()
            self._owners[block] -= 1
            if self._owners[block] == 0 and block in self._keys:
                self._kept[block] = None
            elif self._owners[block] == 0:
                self._tails.pop(block, None)
                self._free.append(block)

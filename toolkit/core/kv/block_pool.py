"""Which blocks of the cache are in use, by how many owners, and what the idle ones still hold."""

import heapq
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence

from graphswitch.core.request import FOREVER


class BlockPool:
    """Reference-counted block numbers. The lowest go first, so that the pool can shrink again.

    A block that has been given a key can be found by it, even after its last owner has gone, until it is needed again.
    Blocks are allocated and released only in a core's turn. `hold` may be called from anywhere.

    Attributes:
        soft_limit: up to this capacity, the pool grows sooner than reuse a block that has a key, unless it `is_sized`.
    """

    def __init__(self, resize: Callable[[int], None], least: int = 1, limit: int = FOREVER) -> None:
        self.least, self.soft_limit, self.limit = min(least, limit), 0, limit
        self.is_sized = False
        self._resize = resize
        self._owners: list[int] = []
        self._free: list[int] = []  # a heap
        self._kept: OrderedDict[int, None] = OrderedDict()  # with a key and no owner, least recently used first
        self._keys: dict[int, bytes] = {}
        self._by_key: dict[bytes, int] = {}
        self._tails: dict[int, int] = {}  # how many slots are written, in blocks that someone may append to
        self._held: dict[weakref.ref[object], Sequence[int]] = {}  # by callers' caches
        self._let_go: deque[weakref.ref[object]] = deque()
        self._lock = threading.RLock()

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

    def occupied(self) -> int:
        """One more than the last block that is in use or has a key."""
        return next((i + 1 for i in reversed(range(self.capacity)) if self._owners[i] or i in self._keys), 0)

    def make_room(self, count: int) -> None:
        """Grow, if need be, so that this many can be allocated. Raises MemoryError, and then nothing has changed."""
        with self._lock:
            self._settle()
            capacity, missing = self.capacity, count - len(self._free)
            needed = missing - len(self._kept)
            if needed > self.limit - capacity:
                raise MemoryError(f"{count:,} more cache blocks are needed, but the limit is {self.limit:,} in all")
            if needed > 0 or (missing > 0 and capacity < self.soft_limit and not self.is_sized):
                ample = max(min(2 * capacity, self.soft_limit), self.least, capacity)
                if needed > 0:
                    ample = max(ample, capacity + capacity // 4)
                try:
                    self.grow_to(max(ample, capacity + needed))
                except MemoryError:
                    self.grow_to(capacity + needed)

    def grow_to(self, capacity: int) -> None:
        with self._lock:
            if (capacity := min(capacity, self.limit)) > self.capacity:
                self._resize(capacity)
                self._free += range(self.capacity, capacity)
                self._owners += [0] * (capacity - self.capacity)

    def shrink_to(self, capacity: int, copy: Callable[[list[tuple[int, int]]], None]) -> None:
        """No further than the last block in use. The newest prefixes stay, and `copy` moves them if they must move."""
        with self._lock:
            self._settle()
            capacity = max(capacity, next((i + 1 for i in reversed(range(self.capacity)) if self._owners[i]), 0))
            if capacity >= self.capacity:
                return
            for _ in range(self.capacity - len(self._free) - capacity):
                heapq.heappush(self._free, self._evict())
            moves = {block: heapq.heappop(self._free) for block in self._kept if block >= capacity}
            copy(list(moves.items()))
            self._keys = {moves.get(block, block): key for block, key in self._keys.items()}
            self._kept = OrderedDict.fromkeys(moves.get(block, block) for block in self._kept)
            del self._owners[capacity:]
            self._index()
            self._resize(capacity)

    def allocate(self, count: int) -> list[int]:
        with self._lock:
            self.make_room(count)
            blocks = [heapq.heappop(self._free) if self._free else self._evict() for _ in range(count)]
            self.retain(blocks)
            return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        with self._lock:
            for block in blocks:
                self._owners[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """A block with a key stays findable. A sequence's last blocks are evicted first, so its prefix lasts."""
        with self._lock:
            for block in reversed(blocks):
                self._owners[block] -= 1
                if self._owners[block] == 0 and block in self._keys:
                    self._kept[block] = None
                elif self._owners[block] == 0:
                    self._tails.pop(block, None)
                    heapq.heappush(self._free, block)

    def hold(self, blocks: Sequence[int], holder: object) -> None:
        """Retain blocks until a caller's cache dies. That is noted with no lock and no Python, so it is never lost."""
        with self._lock:
            self.retain(blocks)
            self._held[weakref.ref(holder, self._let_go.append)] = blocks

    @property
    def held(self) -> int:
        """About how many blocks callers' caches have. It takes no lock, so the garbage collector may ask."""
        return sum(len(blocks) for holder, blocks in self._held.copy().items() if holder() is not None)

    def publish(self, block: int, key: bytes) -> None:
        """Say what a full block holds. Nobody may write it again."""
        with self._lock:
            if block not in self._keys and key not in self._by_key:
                self._keys[block], self._by_key[key] = key, block
                self._tails.pop(block, None)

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
            if block not in self._keys:
                self._tails[block] = filled

    def claim_tail(self, block: int, filled: int) -> bool:
        """Whether the caller may append to a shared block: it ends there, and nobody else has been told so."""
        with self._lock:
            return self._tails.get(block) == filled and bool(self._tails.pop(block))

    def forget_keys(self) -> None:
        with self._lock:
            self._keys = {}
            self._index()

    def recount(self, owned: Iterable[Sequence[int]]) -> None:
        """After an interruption at any point, work everything out again from the requests' blocks and the keys."""
        with self._lock:
            self._held = {holder: blocks for holder, blocks in self._held.items() if holder() is not None}
            self._owners = [0] * self.capacity
            for blocks in (*owned, *self._held.values()):
                self.retain(blocks)
            self._index()

    def _index(self) -> None:
        """Derive the rest from the owners and the keys."""
        self._by_key = {key: block for block, key in self._keys.items() if block < self.capacity}
        self._keys = {block: key for key, block in self._by_key.items()}
        self._kept = OrderedDict.fromkeys(
            b for b in (*self._kept, *self._keys) if b in self._keys and not self._owners[b]
        )
        self._free = [block for block, owners in enumerate(self._owners) if not owners and block not in self._keys]
        self._tails = {b: filled for b, filled in self._tails.items() if b < self.capacity and self._owners[b]}

    def _evict(self) -> int:
        block, _ = self._kept.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block

    def _settle(self) -> None:
        while self._let_go:
            self.release(self._held.pop(self._let_go[0], ()))
            self._let_go.popleft()

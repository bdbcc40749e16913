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

    def __init__(self, resize: Callable[[int], None], min_capacity: int = 1, limit: int = FOREVER) -> None:
        self.min_capacity, self.soft_limit, self.limit = min(min_capacity, limit), 0, limit
        self.is_sized = False
        self._resize = resize
        self._ref_counts: list[int] = []
        self._free: list[int] = []  # a heap
        self._evictable: OrderedDict[int, None] = OrderedDict()  # with a key and no owner, least recently used first
        self._keys: dict[int, bytes] = {}
        self._by_key: dict[bytes, int] = {}
        self._tails: dict[int, int] = {}  # how many slots are written, in blocks that someone may append to
        self._held: dict[weakref.ref[object], Sequence[int]] = {}  # by callers' caches
        self._dead_holders: deque[weakref.ref[object]] = deque()
        self._lock = threading.RLock()

    @property
    def capacity(self) -> int:
        return len(self._ref_counts)

    @property
    def in_use(self) -> int:
        with self._lock:
            self._release_dead()
            return self.capacity - len(self._free) - len(self._evictable)

    @property
    def available(self) -> int:
        return self.limit - self.in_use

    def occupied(self) -> int:
        """One more than the last block that is in use or has a key."""
        return max(self._end_of_used(), max(self._keys, default=-1) + 1)

    def make_room(self, count: int) -> None:
        """Grow, if need be, so that this many can be allocated. Raises MemoryError, and then nothing has changed."""
        with self._lock:
            self._release_dead()
            capacity, not_free = self.capacity, count - len(self._free)
            missing = not_free - len(self._evictable)
            if missing > self.limit - capacity:
                raise MemoryError(f"{count:,} more cache blocks are needed, but the limit is {self.limit:,} in all")
            spares_prefixes = not_free > 0 and capacity < self.soft_limit and not self.is_sized
            if missing <= 0 and not spares_prefixes:
                return
            ample = max(min(2 * capacity, self.soft_limit), self.min_capacity)
            if missing > 0:
                ample = max(ample, capacity + capacity // 4)
            try:
                self.grow_to(max(ample, capacity + missing))
            except MemoryError:
                self.grow_to(capacity + missing)

    def grow_to(self, capacity: int) -> None:
        with self._lock:
            if (capacity := min(capacity, self.limit)) > self.capacity:
                self._resize(capacity)
                self._free += range(self.capacity, capacity)
                self._ref_counts += [0] * (capacity - self.capacity)

    def shrink_to(self, capacity: int, copy: Callable[[list[tuple[int, int]]], None]) -> None:
        """No further than the last block in use. The newest prefixes stay, and `copy` moves them if they must move."""
        with self._lock:
            self._release_dead()
            capacity = max(capacity, self._end_of_used())
            if capacity >= self.capacity:
                return
            for _ in range(self.capacity - len(self._free) - capacity):
                heapq.heappush(self._free, self._evict())
            moves = {block: heapq.heappop(self._free) for block in self._evictable if block >= capacity}
            copy(list(moves.items()))
            self._keys = {moves.get(block, block): key for block, key in self._keys.items()}
            self._evictable = OrderedDict.fromkeys(moves.get(block, block) for block in self._evictable)
            del self._ref_counts[capacity:]
            self._reindex()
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
                self._ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """A block with a key stays findable. A sequence's last blocks are evicted first, so its prefix lasts."""
        with self._lock:
            for block in reversed(blocks):
                self._ref_counts[block] -= 1
                if self._ref_counts[block] == 0 and block in self._keys:
                    self._evictable[block] = None
                elif self._ref_counts[block] == 0:
                    self._tails.pop(block, None)
                    heapq.heappush(self._free, block)

    def hold(self, blocks: Sequence[int], holder: object) -> None:
        """Retain blocks until a caller's cache dies. That is noted with no lock and no Python, so it is never lost."""
        with self._lock:
            self.retain(blocks)
            self._held[weakref.ref(holder, self._dead_holders.append)] = blocks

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
            self._release_dead()
            if (block := self._by_key.get(key)) is not None:
                self._evictable.pop(block, None)
                self._ref_counts[block] += 1
            return block

    def mark_tail(self, block: int, filled: int) -> None:
        """Say that a block is written up to here, so that one owner may `claim_tail` and append in place."""
        with self._lock:
            if block not in self._keys:
                self._tails[block] = filled

    def claim_tail(self, block: int, filled: int) -> bool:
        """Whether the caller may append to a shared block: it ends there, and nobody else has been told so."""
        with self._lock:
            if self._tails.get(block) != filled:
                return False
            del self._tails[block]
            return True

    def forget_keys(self) -> None:
        with self._lock:
            self._keys = {}
            self._reindex()

    def recount(self, owned: Iterable[Sequence[int]]) -> None:
        """After an interruption at any point, work everything out again from the requests' blocks and the keys."""
        with self._lock:
            self._held = {holder: blocks for holder, blocks in self._held.items() if holder() is not None}
            self._ref_counts = [0] * self.capacity
            for blocks in (*owned, *self._held.values()):
                self.retain(blocks)
            self._reindex()

    def _reindex(self) -> None:
        """Derive the rest from the owners and the keys."""
        self._by_key = {key: block for block, key in self._keys.items() if block < self.capacity}
        self._keys = {block: key for key, block in self._by_key.items()}
        owned = {block for block, count in enumerate(self._ref_counts) if count}
        unowned = (block for block in (*self._evictable, *self._keys) if block in self._keys and block not in owned)
        self._evictable = OrderedDict.fromkeys(unowned)
        self._free = [block for block in range(self.capacity) if block not in owned and block not in self._keys]
        self._tails = {block: filled for block, filled in self._tails.items() if block in owned}

    def _end_of_used(self) -> int:
        """One more than the last block that has an owner."""
        return next((block + 1 for block in reversed(range(self.capacity)) if self._ref_counts[block]), 0)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block

    def _release_dead(self) -> None:
        """Release the blocks of callers' caches that have died."""
        while self._dead_holders:
            self.release(self._held.pop(self._dead_holders[0], ()))
            self._dead_holders.popleft()

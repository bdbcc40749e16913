"""The states of recurrent layers. A state cannot be cut back, so each step writes a new one and changes no other."""

import weakref
from collections import OrderedDict
from collections.abc import Callable

from graphswitch.core.request import StateSlot

_MIN_CAPACITY = 4


class StatePool:
    """Hands out state slots, and is used only in a core's turn.

    Attributes:
        checkpoints: states from which a later request can start, by the key of the block that they end, oldest first.
        soft_limit: up to this capacity, the pool grows sooner than drop a checkpoint, unless it `is_sized`.
    """

    def __init__(self, resize: Callable[[int, int], None]) -> None:
        self.checkpoints: OrderedDict[bytes, StateSlot] = OrderedDict()
        self.soft_limit, self.is_sized = 0, False
        self._resize = resize  # takes the new capacity, and how many slots to copy
        self._slots: list[weakref.ref[StateSlot] | None] = []

    @property
    def capacity(self) -> int:
        return len(self._slots)

    @property
    def in_use(self) -> int:
        """Not counting checkpoints."""
        return max(self.capacity - len(self._free()) - len(self.checkpoints), 0)

    def take(self, count: int) -> list[StateSlot]:
        """Raises MemoryError."""
        while len(free := self._free()) < count:
            missing = count - len(free)
            may_grow = self.capacity < self.soft_limit and not self.is_sized
            if self.checkpoints and not may_grow:
                self.checkpoints.popitem(last=False)
                continue
            capacity = self.capacity
            ample = max(capacity * 5 // 4, min(2 * capacity, self.soft_limit), _MIN_CAPACITY)
            try:
                self.grow_to(max(capacity + missing, ample))
            except MemoryError:
                self.checkpoints.clear()
                self.grow_to(capacity + count - len(self._free()))
        slots = [StateSlot(index) for index in free[:count]]
        for slot in slots:
            self._slots[slot.index] = weakref.ref(slot)
        return slots

    def grow_to(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._resize(capacity, max((slot.index + 1 for slot in self._live()), default=0))
            self._slots += [None] * (capacity - self.capacity)

    def shrink_to(self, capacity: int, copy: Callable[[list[tuple[int, int]]], None]) -> None:
        """No further than the slots in use. The newest checkpoints stay."""
        while self.checkpoints and len(self._live()) > capacity:
            self.checkpoints.popitem(last=False)
        live = self._live()
        if (capacity := max(capacity, len(live))) < self.capacity:
            for slot, index in zip([slot for slot in live if slot.index >= capacity], self._free(), strict=False):
                copy([(slot.index, index)])
                self._slots[index], slot.index = weakref.ref(slot), index
            del self._slots[capacity:]
            self._resize(capacity, capacity)

    def _live(self) -> list[StateSlot]:
        slots = (None if ref is None else ref() for ref in self._slots)
        return [slot for index, slot in enumerate(slots) if slot is not None and slot.index == index]

    def _free(self) -> list[int]:
        return sorted(set(range(self.capacity)) - {slot.index for slot in self._live()})

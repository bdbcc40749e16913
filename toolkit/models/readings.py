"""What has been read from a model, kept so that an unchanged model need not be read again."""

import gc
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from .inspection.snapshot import Held, Snapshot, Sources
from .skeleton import Tree

T = TypeVar("T", bound=Tree)


class Reading(Generic[T]):
    """All that it takes to load an unchanged model again. It keeps no weight alive that the model does not.

    Its snapshot holds the modules' hooks and attributes, which may refer to the model. So that the model can still be
    freed, nothing holds a reading but itself, and the next full garbage collection takes it.
    """

    def __init__(self, snapshot: Snapshot, tree: T, sources: Sources) -> None:
        self.snapshot, self.tree, self.sources = snapshot, tree, sources
        self._itself: Reading[T] | None = self
        _readings.add(self)
        if gc.isenabled():
            gc.collect(1)  # which moves it to the oldest generation

    @classmethod
    def weakly(cls, snapshot: Snapshot, tree: T, tensors: list[Tensor]) -> Callable[[], "Reading[T] | None"]:
        """A weak reference to a new reading. There is none unless each tensor is the model's, or a view of one."""
        held = snapshot.held()
        sources = None if held is None or held.watched.others else Sources.among(held.tensors, tensors)
        return (lambda: None) if sources is None else weakref.ref(cls(snapshot, tree, sources))

    def held_by(self, model: nn.Module) -> Held | None:
        """The model's modules and tensors. If it has changed there are none, and the reading is forgotten."""
        if (held := self.snapshot.held()) is not None and self.snapshot.matches(model, held):
            return held
        self.forget()
        return None

    def forget(self) -> None:
        self._itself = None


_readings: weakref.WeakSet[Reading[Any]] = weakref.WeakSet()


def forget_readings() -> None:
    """They may be all that still holds an attribute which a model has lost."""
    for reading in _readings.copy():
        reading.forget()

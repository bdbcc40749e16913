"""What a recording of a user's function touched, by which two captures are compared and a stale one is known."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from graphswitch.ops.runtime.torch_internals import tree_leaves
from graphswitch.ops.runtime.trees import tensors_in

from .identity import describe, layout


class Footprint:
    """The calls of a recording, and the memory from outside it that they use. It keeps none of that alive."""

    def __init__(self) -> None:
        self.calls: list[Hashable] = []
        self.written: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._made: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._outside: dict[int, weakref.ref[UntypedStorage]] = {}  # by address

    def note(self, call: Hashable, values: Any, written: Sequence[Tensor] = (), result: Any = None) -> None:
        self.calls.append((call, describe(values, self._origin)))
        self.written.update(tensor.untyped_storage() for tensor in written)
        for tensor in tensors_in(tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self.written:
                self._made.setdefault(storage, len(self.calls))

    def is_in_place(self) -> bool:
        """Whether all of the outside memory is still alive, at the same address."""
        for address, ref in self._outside.items():
            storage = ref()
            if storage is None or storage.data_ptr() != address:
                return False
        return True

    def _origin(self, tensor: Tensor) -> Hashable:
        """The number of the call that made the tensor, or else minus its storage's address, with its layout."""
        storage = tensor.untyped_storage()
        if storage not in self._made:
            self._outside.setdefault(storage.data_ptr(), weakref.ref(storage))
        return self._made.get(storage) or -storage.data_ptr(), tensor.storage_offset(), layout(tensor)

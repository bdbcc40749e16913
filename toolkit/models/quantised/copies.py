"""Quantised or packed copies of weights. Each is kept while its original lives and its bytes stay the same."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from graphswitch.graphs.identity import placement

T = TypeVar("T")


class _Entry(NamedTuple):
    checksum: object  # of the original, when the copy was made
    copy: Any


_copies: WeakKeyDictionary[UntypedStorage, dict[Hashable, _Entry]] = WeakKeyDictionary()
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def cached_copy(original: Tensor, form: Hashable, checksum: object, make: Callable[[], T]) -> T:
    """`form` tells one original's copies apart. The copy is made again if the checksum is not what it was."""
    with _lock:
        entries = _copies.setdefault(original.untyped_storage(), {})
        key = placement(original), form
        if key not in entries or entries[key].checksum != checksum:
            entries[key] = _Entry(checksum, make())
        copy: T = entries[key].copy
        return copy


def forget_copies() -> None:
    with _lock:
        _copies.clear()

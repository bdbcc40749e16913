"""Quantised or packed copies of weights. Each is kept while its original lives and its bytes stay the same."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from graphswitch.graphs.identity import placement

T = TypeVar("T")

_copies: WeakKeyDictionary[UntypedStorage, dict[Hashable, tuple[object, Any]]] = WeakKeyDictionary()
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def cached_copy(original: Tensor, form: Hashable, checksum: object, make: Callable[[], T]) -> T:
    """`form` tells one original's copies apart. The copy is made again if the checksum is not what it was."""
    with _lock:
        made, key = _copies.setdefault(original.untyped_storage(), {}), (placement(original), form)
        if key not in made or made[key][0] != checksum:
            made[key] = checksum, make()
        copy: T = made[key][1]
        return copy


def forget_copies() -> None:
    with _lock:
        _copies.clear()

"""What graphswitch keeps for a user's model. It is kept off the model, and freed with it."""

import os
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

T = TypeVar("T")

_tables: WeakKeyDictionary[nn.Module, dict[Hashable, Any]] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_tables.clear)  # a thread that the child lacks may hold the values' locks


def kept_for(
    model: nn.Module, key: Hashable, make: Callable[[], T], is_valid: Callable[[T], bool] = lambda value: True
) -> T:
    """The model's value for this key, which is made if there is no valid one. It must not refer to the model.

    If two threads make one at once, both get the first. No lock is held, since `make` may wait for another thread.
    """
    table = _tables.setdefault(model, {})
    value: T | None = table.get(key)
    if value is not None and not is_valid(value):
        table.pop(key, None)
        value = None  # its memory is freed before the new one takes any
    if value is None:
        value = table.setdefault(key, make())
    return value

"""A new thread has no scope. `generate` carries its scope there, and any other call can at least give a warning."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, ref

from graphswitch.ops.runtime.scope import Scope, active_scope, own_scope

Method = Callable[..., Any]
Continue = Callable[[Scope], AbstractContextManager[object]]
"""Opens, in the calling thread, a scope that carries on another thread's."""

_started_in: WeakKeyDictionary[threading.Thread, ref[Scope]] = WeakKeyDictionary()


class ScopeCarrier:
    """Notes the scope when `model.generate` is looked up, so that `Thread(target=model.generate)` runs in it."""

    def __init__(self, continued: Continue, stock: Method) -> None:
        self._continued, self._stock = continued, stock

    def __get__(self, model: object, owner: type | None = None) -> Method:
        if model is None:
            return self._stock
        if (origin := own_scope()) is None:
            return MethodType(self._stock, model)
        return MethodType(_CarriedGenerate(self._stock, partial(self._continued, origin)), model)


class _CarriedGenerate:
    """`generate` as it was looked up inside a scope. A thread that has no scope of its own continues that one."""

    def __init__(self, stock: Method, continued: Callable[[], AbstractContextManager[object]]) -> None:
        update_wrapper(self, stock)
        self._stock, self._continued, self._thread = stock, continued, threading.current_thread()

    @property
    def __call__(self) -> Method:
        """A property leaves no frame of ours on the stack, so transformers' warnings name the caller's own line."""
        is_at_home = own_scope() is not None or threading.current_thread() is self._thread
        return self._stock if is_at_home else self._in_the_carried_scope

    def _in_the_carried_scope(self, *args: Any, **kwargs: Any) -> Any:
        with self._continued():
            return self._stock(*args, **kwargs)


def starting_scope() -> Scope | None:
    """The scope in which this thread was started, while that is open and the thread has none of its own."""
    reference = _started_in.get(threading.current_thread())
    if reference is None or (scope := reference()) is None:
        return None
    return scope if scope.is_open and scope.traits.switches and active_scope() is None else None


def noting_the_scope(stock: Method) -> Method:
    @wraps(stock)
    def start(thread: threading.Thread) -> Any:
        if (scope := own_scope() or starting_scope()) is not None:
            _started_in[thread] = ref(scope)
        return stock(thread)

    return start

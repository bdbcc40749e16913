"""`gs.swap`: in `eager`, another package's functions dispatch to their twins."""

import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from graphswitch.ops.runtime.block import Block
from graphswitch.ops.runtime.scope import active_scope

from .import_hook import ImportHook
from .stand_ins import StandIns

Function = Callable[..., Any]

lock = threading.RLock()
"""Held to open or close a scope. Reentrant, since the garbage collector may close a generator's at any moment."""

_everywhere: list["swap"] = []
_in_blocks: list["swap"] = []
in_force: ContextVar[tuple["swap", ...]] = ContextVar("graphswitch_swaps", default=())
"""The swaps whose `with` blocks this code is in."""
_running: ContextVar[tuple[Function, ...]] = ContextVar("graphswitch_twins", default=())
"""The stand-ins whose twins this code has been called from."""


class swap(Block["swap"]):
    """In `eager` and `auto`, calls of a module's `X` go to its `f_X`. Other modes, and no scope, get `X`.

    Called alone, it holds for every later scope, until `undo`. As a `with` block, it holds inside the block.
    The module may be imported at any time, but a name taken earlier by `from module import X` cannot follow.

    Args:
        module_name: as it would be imported.
        prefix: what marks a twin.
    """

    _name = "gs.swap(...)"

    def __init__(self, module_name: str, prefix: str = "f_") -> None:
        if not isinstance(module_name, str) or not all(map(str.isidentifier, module_name.split("."))):
            raise ValueError(f"gs.swap takes a module's name, such as 'my_package.ops', not {module_name!r}")
        if not isinstance(prefix, str) or not prefix.isidentifier():
            raise ValueError(f"prefix must be the start of a name, such as 'f_', not {prefix!r}")
        self._module_name, self._prefix = module_name, prefix
        self._join(_everywhere)

    def undo(self) -> None:
        with lock:
            for swaps in (_everywhere, _in_blocks):
                swaps[:] = [other for other in swaps if other is not self]
            DISPATCHERS.refresh()

    def _open(self) -> "swap":
        self._join(_in_blocks)
        in_force.set((*in_force.get(), self))
        return self

    def _close(self) -> None:
        in_force.set(tuple(other for other in in_force.get() if other is not self))
        self.undo()

    def _join(self, swaps: list["swap"]) -> None:
        with lock:
            _everywhere[:] = [other for other in _everywhere if other is not self]
            swaps.append(self)
            DISPATCHERS.refresh()


class _Dispatchers:
    """The stand-ins for swapped functions. They are in their modules only while a scope is open."""

    def __init__(self) -> None:
        self._scopes_are_open = False
        self._hook = ImportHook(self._after_import)
        self._stand_ins = StandIns(_dispatcher)

    def install(self) -> None:
        self._scopes_are_open = True
        self.refresh()

    def remove(self) -> None:
        self._scopes_are_open = False
        self.refresh()

    def refresh(self) -> None:
        swaps = {(each._module_name, each._prefix) for each in (*_everywhere, *_in_blocks) if self._scopes_are_open}
        self._hook.watch({module_name for module_name, _ in swaps})
        wanted = {
            (module, name)
            for module_name, prefix in swaps
            if (module := sys.modules.get(module_name)) is not None
            for name in _twinned(module, prefix)
        }
        self._stand_ins.remove(keeping=wanted)
        self._stand_ins.install(wanted)

    def _after_import(self) -> None:
        with lock:
            self.refresh()


def _twinned(module: ModuleType, prefix: str) -> list[str]:
    """The names of the module's functions that have a twin."""

    def is_function(name: str) -> bool:
        value = getattr(module, name)
        return callable(value) and not isinstance(value, type)

    names = set(dir(module))
    return [name for name in names if prefix + name in names and is_function(name) and is_function(prefix + name)]


def _dispatcher(module: ModuleType, name: str) -> Function:
    """It reads the mode at each call, so it stays right for code that imports it inside a scope and keeps it."""
    original = getattr(module, name)

    @wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        scope = None if torch.compiler.is_dynamo_compiling() else active_scope()
        is_in_its_twin = scope is not None and dispatch in _running.get()  # a twin may call its original
        if scope is None or not scope.traits.runs_op_by_op or is_in_its_twin:
            return original(*args, **kwargs)
        for each in reversed([*_everywhere, *(block for block in in_force.get() if block in _in_blocks)]):
            twin = each._prefix + name
            if sys.modules.get(each._module_name) is module and callable(getattr(module, twin, None)):
                for tally in scope.tallies:
                    tally[f"{each._module_name}.{name}", twin] += 1
                token = _running.set((*_running.get(), dispatch))
                try:
                    return getattr(module, twin)(*args, **kwargs)
                finally:
                    _running.reset(token)
        return original(*args, **kwargs)

    return dispatch


DISPATCHERS = _Dispatchers()

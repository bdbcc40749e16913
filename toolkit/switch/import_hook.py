"""Tells when one of some modules has been imported. The module keeps no mark of it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """A finder that lets the others find, and is in `sys.meta_path` only while it has names to watch."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self._names: set[str] = set()

    def watch(self, names: set[str]) -> None:
        self._names = names
        if bool(names) != (self in sys.meta_path):  # a new list, since another thread may be walking this one
            others = [finder for finder in sys.meta_path if finder is not self]
            sys.meta_path = [self, *others] if names else others

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._names:
            for finder in sys.meta_path:
                if finder is not self and (spec := finder.find_spec(name, path, target)) is not None:
                    if spec.loader is not None:
                        spec.loader = _Notifying(spec, self._notify)  # type: ignore[assignment]
                    return spec
        return None


class _Notifying:
    """Stands in for a module's loader until the module runs, and tells when it has."""

    def __init__(self, spec: ModuleSpec, notify: Callable[[], None]) -> None:
        self._spec, self._notify = spec, notify
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._notify()

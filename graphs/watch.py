"""The Python state that a user's function can reach. A recording freezes it, so a change must be noticed."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import compress
from operator import attrgetter, call, getitem, is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, strided

from graphswitch.ops.runtime.registry import Op

from .identity import PLAIN

MAX_PLACES = 50_000
_MAX_ITEMS = 4096  # of a longer container, such as a vocabulary, only the length is watched
_LIBRARIES = {"torch", "transformers", "numpy", "graphswitch", *sys.stdlib_module_names}
_TENSOR_STATE = (Tensor.data_ptr, Tensor.size, Tensor.stride, attrgetter("dtype", "requires_grad"))


class _Place(NamedTuple):
    """Where a value is found: `read(container, key)`."""

    read: Callable[[Any, Any], Any]
    container: Any
    key: Any


class Watch:
    """A snapshot of closures, named globals, attributes and containers, followed outwards from some roots."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.reaches_an_op = False
        self._places: list[_Place] = []
        self._values: list[Any] = []  # what each place held
        self._sized: list[Any] = []  # containers whose lengths are watched
        self._pending = deque(roots)
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()  # the globals and attributes that the visited functions name
        seen: dict[int, Any] = {}
        while self._pending and len(self._places) < MAX_PLACES:
            value = self._pending.popleft()
            if not isinstance(value, PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
            while not self._pending and self._modules:  # last, when the most names are known
                self._add_named(vars(self._modules.pop()), self._names)
        self._pending.clear()
        self._lengths = list(map(len, self._sized))
        self._tensor_states = self._read_tensors()
        self._columns = _columns_of(self._places)

    def holds(self) -> bool:
        """Whether nothing has changed. It runs before each replay, so its loops are all in C."""
        try:
            same = all(map(is_, map(call, *self._columns), self._values))
        except (LookupError, AttributeError, ValueError):
            return False
        return same and list(map(len, self._sized)) == self._lengths and self._read_tensors() == self._tensor_states

    def drop_changed(self) -> None:
        """Stop watching what has changed since the snapshot: counters and logs that the function itself keeps."""
        kept = [_read(*place) is value for place, value in zip(self._places, self._values, strict=True)]
        self._places = list(compress(self._places, kept))
        self._values = list(compress(self._values, kept))
        self._columns = _columns_of(self._places)
        self._sized = [each for each, length in zip(self._sized, self._lengths, strict=True) if len(each) == length]
        self._lengths = list(map(len, self._sized))

    def _read_tensors(self) -> list[list[Any]]:
        return [list(map(read, self.tensors)) for read in _TENSOR_STATE]

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if value.layout == strided and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
                self.tensors.append(value)
        elif isinstance(value, dict | list | set | deque):
            self._visit_container(value)
        elif isinstance(value, tuple):
            self._pending.extend(value[:_MAX_ITEMS])
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._pending += (value.__self__, value.__func__)
        elif isinstance(value, partial):
            self._pending += (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, ModuleType):
            self.reaches_an_op |= value.__name__.partition(".")[0] == "graphswitch"
            if not _is_library(value.__name__):
                self._modules.append(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, Op):
            self.reaches_an_op = True
        else:
            self._visit_instance(value)

    def _visit_container(self, container: dict[Any, Any] | list[Any] | set[Any] | deque[Any]) -> None:
        self._sized.append(container)
        if len(container) > _MAX_ITEMS or isinstance(container, set):
            return
        if isinstance(container, dict):
            for key in list(container):
                self._add(dict.__getitem__, container, key)
        else:
            for index in range(len(container)):
                self._add(getitem, container, index)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not _is_library(base.__module__):
                for name in vars(base):
                    self._add(getitem, vars(base), name)

    def _visit_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._add(getattr, cell, "cell_contents")
        if not _is_library(function.__globals__.get("__name__", "")):
            names = set(_names_in(function.__code__))
            self._names |= names
            self._add_named(function.__globals__, names)
            self._pending += (function.__defaults__, function.__kwdefaults__)

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names and kind not in (SimpleNamespace, Namespace):
            return
        if kind.__module__.startswith("graphswitch."):
            self._pending.append(getattr(value, "__wrapped__", None))
            return
        self._pending += (kind, getattr(value, "__dict__", None))
        for base in kind.__mro__:
            slots = vars(base).get("__slots__", ())
            for name in [slots] if isinstance(slots, str) else slots:
                self._add(getattr, value, name)

    def _add_named(self, namespace: dict[str, Any], names: set[str]) -> None:
        for name in names & namespace.keys():
            self._add(getitem, namespace, name)

    def _add(self, read: Callable[[Any, Any], Any], container: Any, key: Any) -> None:
        if (value := _read(read, container, key)) is not _MISSING:
            self._places.append(_Place(read, container, key))
            self._values.append(value)
            self._pending.append(value)


_MISSING = object()


def _columns_of(places: list[_Place]) -> list[tuple[Any, ...]]:
    """All the readers, all the containers and all the keys."""
    return list(zip(*places, strict=True)) or [(), (), ()]


def _read(read: Callable[[Any, Any], Any], container: Any, key: Any) -> Any:
    try:
        return read(container, key)
    except (LookupError, AttributeError, ValueError):  # an empty closure cell raises ValueError
        return _MISSING


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)

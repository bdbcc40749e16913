"""Everything about a model that reading it could depend on. Comparing that is far quicker than reading it again."""

import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import starmap
from operator import call, getitem
from typing import Any, NamedTuple

from torch import Tensor, nn, strided
from torch.nn import functional

from graphswitch.eager.cpu import identities
from graphswitch.models.internals import ALL_ATTENTION_FUNCTIONS
from graphswitch.ops.runtime.torch_internals import (
    global_forward_hooks,
    global_forward_pre_hooks,
    own_buffers,
    own_parameters,
    write_count,
)

from .provenance import methods_called
from .reading import walk
from .registry import DESCRIPTIONS

_UNUSED = frozenset(
    name
    for name in vars(nn.Module())
    if any(part in name for part in ("backward", "state_dict", "with_kwargs", "always_called"))
)


class _Watched(NamedTuple):
    """The live tables that a snapshot reads."""

    containers: list[Any]
    tables: list[dict[Any, Any]]  # with `names`, where each of the model's tensors is
    names: list[Any]
    others: list[Tensor]  # that are used, and share no memory with those
    alive: list[Any]  # objects are compared by address, so none may die and leave its address to another


class Held(NamedTuple):
    """A snapshot's modules and tensors. Whoever keeps these alive anyway need not have them looked up again."""

    watched: _Watched
    modules: list[Any]
    tensors: list[Tensor]  # the parameters and buffers, always in the same order, and then the others


class Snapshot:
    """Classes, attributes, hooks, adapters and the weights' addresses, but not the weights' values.

    It holds neither the model, nor a module or a weight that has been taken out of it, so those can be freed.
    """

    def __init__(self, model: nn.Module, used: Iterable[Tensor], counts_writes: bool) -> None:
        modules = list(walk(model))[1:]
        classes = {type(model), *map(type, modules)}
        self._methods = [(kind, name) for kind in classes for name in methods_called(kind)]
        containers = [*_surroundings([model, *modules], classes), *_within(vars(model))]
        for module in modules:
            containers += vars(module), *_within(vars(module))
        owned = (own(module) for module in (model, *modules) for own in (own_parameters, own_buffers))
        places = {id(each): (table, name) for table in owned for name, each in table.items() if each is not None}
        tables, names = [table for table, _ in places.values()], [name for _, name in places.values()]
        others = {id(tensor): tensor for tensor in used if id(tensor) not in places}
        if others:
            memory = set(map(_memory_of, map(getitem, tables, names)))
            others = {key: tensor for key, tensor in others.items() if _memory_of(tensor) not in memory}
        contents = _contents(model, containers)
        # A tensor at another's address and with its layout is as good as that one, unless its values count.
        is_weak = {*(() if counts_writes else places), *map(id, modules)}
        alive = [each for each in contents if id(each) not in is_weak]
        watched = _Watched(containers, tables, names, list(others.values()), alive)

        self._ids = list(map(id, contents))
        # The tables hold a module's weights, so when one dies, its weak reference takes their place.
        self._holder: deque[Any] = deque([watched], maxlen=1)
        self._modules = [weakref.ref(module, self._holder.append) for module in (model, *modules)]
        held = self._held(watched)
        tensors = list(enumerate(held.tensors))
        self._scalars = [index for index, tensor in tensors if tensor.ndim == 0 and not tensor.is_meta]
        self._counted = [index for index, tensor in tensors if counts_writes and not tensor.is_inference()]
        self._kinds = list(map(type, held.tensors))
        self._layout = identities([], held.modules, held.tensors)
        self._state = self._state_of(model, held)

    def held(self) -> Held | None:
        """None if the model has lost a module, or a tensor has become another kind of object."""
        if not isinstance(watched := self._holder[0], _Watched):
            return None
        held = self._held(watched)
        return held if list(map(type, held.tensors)) == self._kinds else None

    def matches(self, model: nn.Module, held: Held | None = None) -> bool:
        held = held or self.held()
        return held is not None and self._has_its_layout(held) and self._state_of(model, held) == self._state

    def is_back(self, model: nn.Module) -> bool:
        """As `matches`, but slower, and true also after a change that has been undone, as `eval` undoes `train`."""
        if (held := self.held()) is None or not self._has_its_layout(held):
            return False
        state = self._state_of(model, held)
        if state[1:] != self._state[1:] or list(map(id, _contents(model, held.watched.containers))) != self._ids:
            return False
        self._state = state
        return True

    def _held(self, watched: _Watched) -> Held:
        tensors: list[Any] = [*map(dict.get, watched.tables, watched.names), *watched.others]
        return Held(watched, list(map(call, self._modules))[1:], tensors)

    def _has_its_layout(self, held: Held) -> bool:
        return identities([], held.modules, held.tensors) == self._layout

    def _state_of(self, model: nn.Module, held: Held) -> tuple[object, ...]:
        """The tensors must have the layout that they had."""
        return (
            (identities(held.watched.containers, [], []), identities([vars(model)], [], [])),
            (type(model), *map(id, filter(callable, vars(model).values()))),
            [getattr(method, "stands_for", method) for method in starmap(getattr, self._methods)],
            [held.tensors[index].item() for index in self._scalars],
            [held.tensors[index].is_inference() or write_count(held.tensors[index]) for index in self._counted],
        )


class Sources(NamedTuple):
    """How to make some tensors again from a snapshot's, of which each is one, or a view of one."""

    indices: list[int]
    views: dict[int, tuple[Any, ...]]  # the arguments of `as_strided`, by a tensor's place

    @classmethod
    def among(cls, held: list[Tensor], tensors: list[Tensor]) -> "Sources | None":
        by_id = {id(tensor): index for index, tensor in enumerate(held)}
        views = {place: tensor for place, tensor in enumerate(tensors) if id(tensor) not in by_id}
        by_memory = {(_memory_of(tensor), tensor.dtype): index for index, tensor in enumerate(held)} if views else {}
        for view in views.values():
            if (index := by_memory.get((_memory_of(view), view.dtype))) is None:
                return None
            by_id[id(view)] = index
        layouts = {place: (view.shape, view.stride(), view.storage_offset()) for place, view in views.items()}
        return cls([by_id[id(tensor)] for tensor in tensors], layouts)

    def tensors(self, held: list[Tensor]) -> list[Tensor]:
        tensors = [held[index] for index in self.indices]
        for place, layout in self.views.items():
            tensors[place] = tensors[place].as_strided(*layout)
        return tensors


def _memory_of(tensor: Tensor) -> object:
    return tensor.untyped_storage() if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == strided else None


def _contents(model: nn.Module, containers: list[Any]) -> list[Any]:
    """Every object that is compared. The model's callables are left out, since a bound one would keep it alive."""
    own = {name: x for name, x in vars(model).items() if isinstance(x, nn.Module) or not callable(x)}
    tables = [own, *filter(None, containers)]
    return [
        *vars(model),
        *(x for each in tables for x in ((*each, *each.values()) if isinstance(each, dict) else each)),
    ]


def _surroundings(modules: list[nn.Module], classes: set[type]) -> Iterator[Any]:
    """The tables outside the model's modules that a reading consults. The model itself comes first."""
    yield from (global_forward_hooks, global_forward_pre_hooks, DESCRIPTIONS)
    yield from (ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping, vars(functional))
    homes = {kind.__module__ for kind in classes if kind.__module__.startswith("transformers.models.")}
    yield from (vars(sys.modules[home]) for home in {type(modules[0]).__module__, *homes})
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    for config in configs.values():
        yield from (state := getattr(config, "__dict__", {}), *_within(state))


def _within(state: dict[Any, Any]) -> list[Any]:
    """The lists and dicts in a dict, at any depth, that a forward pass could read."""
    found = [value for name, value in state.items() if isinstance(value, (dict, list)) and name not in _UNUSED]
    return found + [inner for each in found if each and isinstance(each, dict) for inner in _within(each)]

"""Everything about a model that reading it could depend on. Comparing that is far quicker than reading it again."""

import sys
from collections.abc import Iterable, Iterator
from itertools import starmap
from operator import is_not
from typing import Any

from torch import Tensor, nn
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


class Snapshot:
    """Classes, attributes, hooks, adapters and the weights' addresses, but not the weights' values.

    It holds no reference to the model itself, so the model can be freed.
    """

    def __init__(self, model: nn.Module, used: Iterable[Tensor], counts_writes: bool) -> None:
        self._modules: list[Any] = list(walk(model))[1:]
        classes = {type(model), *map(type, self._modules)}
        self._methods = [(kind, name) for kind in classes for name in methods_called(kind)]
        self._containers = [*_surroundings([model, *self._modules], classes), *_within(vars(model))]
        for module in self._modules:
            self._containers += vars(module), *_within(vars(module))
        # Objects are compared by address, so none may die and leave its address to another.
        self._alive = self._contents(model)
        tables = (own(module) for module in (model, *self._modules) for own in (own_parameters, own_buffers))
        held = [tensor for table in tables for tensor in table.values() if tensor is not None]
        self._tensors = list({id(tensor): tensor for tensor in (*held, *used)}.values())
        self._scalars = [tensor for tensor in self._tensors if tensor.ndim == 0 and not tensor.is_meta]
        self._counted = [tensor for tensor in self._tensors if counts_writes and not tensor.is_inference()]
        self._state = self._state_of(model)

    def matches(self, model: nn.Module) -> bool:
        return self._state_of(model) == self._state

    def is_back(self, model: nn.Module) -> bool:
        """As `matches`, but slower, and true also after a change that has been undone, as `eval` undoes `train`."""
        state, contents = self._state_of(model), self._contents(model)
        if state[2:] != self._state[2:] or len(contents) != len(self._alive) or any(map(is_not, contents, self._alive)):
            return False
        self._state = state
        return True

    def _contents(self, model: nn.Module) -> list[Any]:
        """Every object that is compared. The model's callables are left out, since a bound one would keep it alive."""
        own = {name: x for name, x in vars(model).items() if isinstance(x, nn.Module) or not callable(x)}
        tables = [own, *filter(None, self._containers)]
        return [
            *vars(model),
            *(x for each in tables for x in ((*each, *each.values()) if isinstance(each, dict) else each)),
        ]

    def _state_of(self, model: nn.Module) -> tuple[object, ...]:
        return (
            identities(self._containers, [], []),
            identities([vars(model)], [], []),
            identities([], self._modules, self._tensors),
            (type(model), *map(id, filter(callable, vars(model).values()))),
            [getattr(method, "stands_for", method) for method in starmap(getattr, self._methods)],
            [tensor.item() for tensor in self._scalars],
            list(map(write_count, self._counted)),
        )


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

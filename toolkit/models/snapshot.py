"""Everything about a model that reading it could depend on. Comparing that is far quicker than reading it again."""

import sys
from collections.abc import Iterable, Iterator
from itertools import starmap
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from graphswitch.eager.cpu import identities

from .provenance import methods_called
from .reading import walk
from .registry import DESCRIPTIONS

_WRITES = attrgetter("_version")
_UNUSED = frozenset(
    name
    for name in vars(nn.Module())
    if any(part in name for part in ("backward", "state_dict", "with_kwargs", "always_called"))
)


class Snapshot:
    """Classes, attributes, hooks, adapters and the weights' addresses, but not the weights' values.

    It does not refer to the model itself, which can so be freed.
    """

    def __init__(self, model: nn.Module, used: Iterable[Tensor], counts_writes: bool) -> None:
        self._modules: list[Any] = list(walk(model))[1:]
        classes = {type(model), *map(type, self._modules)}
        self._methods = [(kind, name) for kind in classes for name in methods_called(kind)]
        self._containers = [*_surroundings(model), *_within(vars(model))]
        for module in self._modules:
            self._containers += vars(module), *_within(vars(module))
        # Objects are compared by address, so none may die and leave its address to another.
        self._alive = [
            x for each in self._containers if each for x in (each.values() if isinstance(each, dict) else each)
        ]
        tables = (table for module in (model, *self._modules) for table in (module._parameters, module._buffers))
        held = [tensor for table in tables for tensor in table.values() if tensor is not None]
        self._tensors = list({id(tensor): tensor for tensor in (*held, *used)}.values())
        self._scalars = [tensor for tensor in self._tensors if tensor.ndim == 0 and not tensor.is_meta]
        self._counted = [tensor for tensor in self._tensors if counts_writes and not tensor.is_inference()]
        self._state = self._state_of(model)

    def matches(self, model: nn.Module) -> bool:
        return self._state_of(model) == self._state

    def _state_of(self, model: nn.Module) -> tuple[object, ...]:
        return (
            identities(self._containers, self._modules, self._tensors),
            identities([vars(model)], [model], []),
            list(starmap(getattr, self._methods)),
            [tensor.item() for tensor in self._scalars],
            list(map(_WRITES, self._counted)),
        )


def _surroundings(model: Any) -> Iterator[Any]:
    """The tables outside the model's modules that a reading consults."""
    yield from (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks, DESCRIPTIONS)
    yield from (ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping)
    yield vars(sys.modules[type(model).__module__])
    yield from (vars(model.config), *_within(vars(model.config)))


def _within(state: dict[Any, Any]) -> list[Any]:
    """The lists and dicts in a dict, at any depth, that a forward pass could read."""
    found = [value for name, value in state.items() if isinstance(value, (dict, list)) and name not in _UNUSED]
    return found + [inner for each in found if each and isinstance(each, dict) for inner in _within(each)]

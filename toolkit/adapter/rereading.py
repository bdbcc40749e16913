"""A hand-written loop calls the model for every token, and reading a model takes a tenth of a step.

So the last reading is kept, beside a shallow copy of everything that it could depend on. Comparing those is quicker.
"""

import operator
import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from graphswitch.engine.driver import Driver
from graphswitch.engine.resources import resources_of
from graphswitch.graphs.identity import Addresses
from graphswitch.models.quantising import version_of
from graphswitch.models.registry import DESCRIPTIONS, read_model
from graphswitch.ops.registry import tensors_in
from graphswitch.ops.scope import active_scope, current_quantisation

_UNUSED = ("backward", "state_dict", "buffers_set", "with_kwargs", "always_called")  # in the names of a module's dicts


class _Reading:
    """A model's driver, with the state that the model was in when it was read."""

    def __init__(self, model: nn.Module) -> None:
        self._quantisation = current_quantisation()
        decoder = read_model(model, self._quantisation)
        self.driver = Driver(decoder, *resources_of(model, decoder), watches_weights=False)
        inner = list(model.modules())[1:]  # a copy of the model's own state might refer to the model, and keep it alive
        self._modules, self._types = inner, list(map(type, inner))
        self._classes: list[Any] = list({type(model), *self._types})
        self._forwards = [kind.forward for kind in self._classes]
        found = [*_surroundings(model), *(each for module in inner for each in _containers(vars(module)))]
        # The step has emptied the CPU's caches, so only the length is read where that says all: a plain linear layer's
        # or list's attributes matter only if there are more of them.
        by_length = {id(vars(module)) for module in inner if type(module) in (nn.Linear, nn.ModuleList)}
        self._sized = [each for each in found if not each or id(each) in by_length]
        self._containers = [each for each in found if each and id(each) not in by_length]
        self._sizes = list(map(len, self._sized))
        self._copies = [each.copy() if isinstance(each, list) else dict(each) for each in self._containers]
        self._own = _own_state(model)
        self._tensors = [*model.parameters(), *model.buffers()]
        # The decoder may also hold views, rounded copies, or tensors of its description's own.
        distinct = {id(tensor): tensor for tensor in (*self._tensors, *tensors_in(decoder))}
        self._addresses, self._forms = Addresses(distinct.values()), self._described()

    def is_current(self, model: nn.Module) -> bool:
        try:
            return (
                self._containers == self._copies
                and list(map(len, self._sized)) == self._sizes
                and list(map(type, self._modules)) == self._types
                and [kind.forward for kind in self._classes] == self._forwards
                and _own_state(model) == self._own
                and not self._addresses.have_moved()
                and self._described() == self._forms
                and resources_of(model, self.driver.decoder).kv_cache is self.driver.cache
            )
        except (RuntimeError, ValueError):  # an array has been replaced, and has no one truth value
            return False

    def _described(self) -> list[Any]:
        """What can change at one address: a view's shape and strides, a scalar's value, and a quantised source."""
        shapes = list(map(operator.attrgetter("shape"), self._tensors))
        scalars = [tensor.item() for tensor, shape in zip(self._tensors, shapes, strict=True) if not shape]
        return [
            shapes,
            list(map(Tensor.stride, self._tensors)),
            scalars,
            self._quantisation.weights and list(map(version_of, self._tensors)),
        ]


def _own_state(model: nn.Module) -> list[Any]:
    return [
        (name, id(value), isinstance(value, dict) and list(map(id, value.values())))
        for name, value in vars(model).items()
    ]


def _surroundings(model: Any) -> Iterator[Any]:
    """The tables outside the model's modules that a reading consults."""
    yield from (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks, DESCRIPTIONS)
    yield from (ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping)
    yield vars(sys.modules[type(model).__module__])
    yield from _containers(vars(model.config))


def _containers(state: dict[Any, Any]) -> Iterator[Any]:
    """A dict, and the lists and dicts within it that a forward pass could read."""
    yield state
    for name, value in state.items():
        # What is added to a module's empty tables is not used by its forward.
        if name in ("_buffers", "_modules", "_parameters") and not value and "_forward_hooks" in state:
            continue
        if isinstance(value, list):
            yield value
        elif isinstance(value, dict) and not any(part in str(name) for part in _UNUSED):
            yield from _containers(value)


def driver_for(model: nn.Module) -> Driver:
    """Readings are kept from a model's second call in a scope, until that closes. Raises Unsupported."""
    scope = active_scope()
    assert scope is not None
    kept: WeakKeyDictionary[nn.Module, _Reading | None] = scope.kept.setdefault(__name__, WeakKeyDictionary())
    if model not in kept:
        kept[model], decoder = None, read_model(model, scope.quantisation)
        return Driver(decoder, *resources_of(model, decoder))
    if (reading := kept[model]) is None or not reading.is_current(model):
        kept[model] = None
        reading = kept[model] = _Reading(model)
    return reading.driver

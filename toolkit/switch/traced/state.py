"""What one of transformers' caches holds, and a copy of it whose tensors have fixed shapes."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from graphswitch.graphs.identity import PLAIN
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.models.internals import Cache, DynamicLayer, DynamicSlidingWindowLayer, PreTrainedConfig

_APPENDING = (DynamicLayer.update, DynamicSlidingWindowLayer.update)
_PLAIN = (*PLAIN, type)
_KEYS_AND_VALUES = ("keys", "values")


class Place(NamedTuple):
    """Where a tensor is: in a list, or in a dict, which may be an object's attributes."""

    holder: Any
    name: Any
    kind: str  # "growing" keys or values, those of the encoder's "source", or "fixed"


class State:
    """A cache, taken apart. Raises NotStatic for one that holds what is not transformers' own.

    Attributes:
        layers: those whose keys and values grow by a token at each step.
        length: how many tokens those have seen.
        skeleton: all but the tensors and the length.
    """

    def __init__(self, cache: Cache) -> None:
        own = getattr(cache, "self_attention_cache", cache)
        self.layers: list[Any] = [layer for layer in own.layers if _appends(layer)]
        self.length: int = self.layers[0].get_seq_length() if self.layers else 0
        crossed = () if own is cache else cache.cross_attention_cache.layers  # type: ignore[attr-defined]
        self._kinds = {id(vars(x)): "growing" for x in self.layers} | {id(vars(x)): "source" for x in crossed}
        self.places: list[Place] = []
        self.tensors: list[Tensor] = []
        self._parts: list[Any] = [type(cache)]
        self._read(_contents(cache))
        self.skeleton = tuple(self._parts)

    def _read(self, holder: Any) -> None:
        kind = self._kinds.get(id(holder))
        for name, value in _items(holder):
            if isinstance(value, Tensor):
                self.places.append(Place(holder, name, kind if kind and name in _KEYS_AND_VALUES else "fixed"))
                self.tensors.append(value)
                self._parts.append(name)
            elif isinstance(value, _PLAIN):
                if not (kind == "growing" and name == "cumulative_length") and name != "_is_user_defined":
                    self._parts += name, value
            elif isinstance(value, PreTrainedConfig):
                self._parts.append(id(value))
            else:
                self._parts += name, type(value)
                self._read(_contents(value))
                self._parts.append(...)


def with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of a cache with these tensors, in the order of its state's."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, (*_PLAIN, PreTrainedConfig)):
        return value
    duplicate = copy.copy(value) if isinstance(value, list | dict) else object.__new__(type(value))
    for name, item in _items(_contents(value)):
        _contents(duplicate)[name] = with_tensors(item, tensors)
    return duplicate


class StaticLayer:
    """The members of a layer whose keys and values have room to spare. Token i lies at place i, whatever the window.

    Attributes:
        cumulative_length: a tensor with the number of tokens before the step, and whether `update` has been called.
    """

    is_compileable = True
    keys: Tensor
    values: Tensor
    cumulative_length: Any

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        position, is_updated = self.cumulative_length
        if is_updated or keys.shape[2] != 1:
            raise NotStatic("it adds more than one token to a layer of its cache")
        self.cumulative_length = position, True
        for kept, new in ((self.keys, keys), (self.values, values)):
            kept.index_copy_(2, position[None], new)
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        position, is_updated = self.cumulative_length
        length: Tensor = position + 1 if is_updated else position
        return length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0


def make_static(layers: list[Any], position: Tensor) -> None:
    for layer in layers:
        layer.__class__, layer.cumulative_length = _static(layer.__class__), (position, False)


def make_plain(layers: list[Any]) -> None:
    """Undo `make_static`, after a step."""
    for layer in layers:
        if not layer.cumulative_length[1]:
            raise NotStatic("it leaves out a layer of its cache")
        layer.__class__, layer.cumulative_length = type(layer).__bases__[0], 0


@functools.cache
def _static(kind: type) -> type:
    members = {name: member for name, member in vars(StaticLayer).items() if not name.startswith("__")}
    return type(kind.__name__, (kind,), members | {"_layer_type": None, "__module__": kind.__module__})


def _appends(layer: Any) -> bool:
    if getattr(type(layer), "update", None) not in _APPENDING:
        return False
    keys = vars(layer).get("keys")
    if vars(layer).get("record_past"):
        raise NotStatic("its cache keeps its past for drafts")
    return keys is not None and keys.ndim == 4


def _items(holder: Any) -> Any:
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def _contents(value: Any) -> Any:
    if type(value) in (list, dict, defaultdict):
        return value
    if not type(value).__module__.startswith("transformers.") or not hasattr(value, "__dict__"):
        raise NotStatic(f"its cache holds a {type(value).__name__}")
    return vars(value)

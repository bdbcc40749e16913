"""A second model on the same weights, whose modules may be changed without a mark on the user's."""

import copy
from typing import Any

from torch import nn

from graphswitch.ops.runtime.torch_internals import own_modules


def shallow_copy(model: nn.Module) -> Any:
    """Each module is copied, with the dicts and lists among its attributes. All else is shared."""
    return _copied(model, {})


def _copied(value: Any, copies: dict[int, nn.Module]) -> Any:
    if not isinstance(value, nn.Module):
        return copy.copy(value) if isinstance(value, dict | list) else value
    if id(value) not in copies:
        duplicate = copies[id(value)] = object.__new__(type(value))
        vars(duplicate).update({name: _copied(item, copies) for name, item in vars(value).items()})
        own_modules(duplicate).update({name: _copied(child, copies) for name, child in own_modules(value).items()})
    return copies[id(value)]

"""A second model on the same weights, whose modules may be changed without a mark on the user's."""

import copy
from typing import Any

from torch import nn


def shallow_copy(model: nn.Module) -> Any:
    """Each module is copied, with the dicts and lists among its attributes. All else is shared."""
    return _copied(model, {})


def _copied(value: Any, copies: dict[int, nn.Module]) -> Any:
    if not isinstance(value, nn.Module):
        return copy.copy(value) if isinstance(value, dict | list) else value
    if id(value) not in copies:
        duplicate = copies[id(value)] = object.__new__(type(value))
        vars(duplicate).update({name: _copied(item, copies) for name, item in vars(value).items()})
        duplicate._modules.update({name: _copied(child, copies) for name, child in value._modules.items()})
    return copies[id(value)]

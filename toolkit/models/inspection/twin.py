"""A second model on the same weights, whose modules may be changed without a mark on the user's."""

import copy
from typing import Any

from torch import nn


def twin_of_model(model: nn.Module) -> Any:
    """Each module is copied, with the dicts and lists among its attributes. All else is shared."""
    return _copied(model, {})


def _copied(value: Any, twins: dict[int, nn.Module]) -> Any:
    if not isinstance(value, nn.Module):
        return copy.copy(value) if isinstance(value, dict | list) else value
    if id(value) not in twins:
        twin = twins[id(value)] = object.__new__(type(value))
        vars(twin).update({name: _copied(item, twins) for name, item in vars(value).items()})
        twin._modules.update({name: _copied(child, twins) for name, child in value._modules.items()})
    return twins[id(value)]

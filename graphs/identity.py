"""What must stay the same for compiled code or a recording to be used again."""

from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from graphswitch.ops.runtime.torch_internals import is_alias_of

PLAIN = (type(None), bool, int, float, str, bytes, Enum, torch.dtype, torch.device)
"""Immutable types, which are compared by value."""


def form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype


def layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def placement(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), layout(tensor)


def aliases(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    return any(is_alias_of(tensor, other) for other in others)


def describe(value: Any, describe_tensor: Callable[[Tensor], Hashable]) -> Hashable:
    """A key for nested arguments: plain values by value, tensors as asked, other objects by identity."""
    if isinstance(value, Tensor):
        return describe_tensor(value)
    if isinstance(value, list | tuple):
        return type(value), *[describe(item, describe_tensor) for item in value]
    if isinstance(value, dict):
        return type(value), describe(list(value.items()), describe_tensor)
    if isinstance(value, PLAIN):
        plain: Any = value.hex() if isinstance(value, float) else value  # NaN equals itself; -0.0 is not 0.0
        return id(type(value)), plain
    return id(value)

"""Two common idioms that Dynamo cannot read once a size or a position varies, rewritten while it traces.

This slows tracing, so it is used only for a module that has been found to need it.
"""

from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rewriting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and "is_causal" in kwargs:  # `is_causal=tokens > 1`: attention refuses a symbol, so this decides it
            kwargs = {**kwargs, "is_causal": True if kwargs["is_causal"] else False}  # noqa: SIM210 - `bool` would not
        elif (func is Tensor.__getitem__ or func is Tensor.__setitem__) and isinstance(args[1], tuple):
            args = *_selected(args[0], args[1]), *args[2:]
        elif func is Tensor.unflatten:  # Dynamo cannot follow this method's own Python from here
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


def _selected(tensor: Tensor, index: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """`cache[:, position]` would be traced for that one position. `select` serves all, and leaves the other items."""
    if not all(isinstance(each, (int, slice, NoneType, EllipsisType)) and not isinstance(each, bool) for each in index):
        return tensor, index
    unnamed = tensor.ndim - len([each for each in index if isinstance(each, (int, slice))])
    dim, rest = 0, []
    for each in index:
        if isinstance(each, int):
            tensor = tensor.select(dim, each)
        else:
            rest.append(each)
            dim += unnamed if isinstance(each, EllipsisType) else isinstance(each, slice)
    return tensor, tuple(rest)

"""torch's own calls in a capture on the CPU: which can be replayed at all, and how, if no op of ours stands in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphswitch.ops.runtime.torch_internals import InferenceMode, below_swapping, schema_of
from graphswitch.ops.runtime.trees import mapped, tensors_in

aten = torch.ops.aten


def is_sized_by_values(function: Any, args: Sequence[Any]) -> bool:
    if function.overloadpacket is aten.index:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in function.tags


def written_by(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if not schema_of(function).is_mutable:
        return []
    declared = [(i, each.name) for i, each in enumerate(schema_of(function).arguments) if each.is_write]
    return list(tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in declared]))


class TorchCall:
    """Makes one of ATen's calls again, and puts its new results where the first ones are. None stands for any other.

    It runs below autograd and swapping, as it did when it was noticed.
    """

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], outs: Sequence[Tensor | None]
    ) -> None:
        self._function = function
        # The caller may go on to change a tensor's shape in place.
        self._args, self._kwargs, self._outs = mapped((args, kwargs, outs), Tensor, Tensor.detach)

    def __call__(self) -> None:
        with InferenceMode(True), below_swapping():
            result = self._function(*self._args, **self._kwargs)
            tensors = (result,) if type(result) is Tensor else tensors_in(result)
            for out, tensor in zip(self._outs, tensors, strict=False):
                if out is None or out.data_ptr() == tensor.data_ptr():
                    continue
                if out.shape != tensor.shape:
                    raise RuntimeError(f"the shape of what {self._function} returns has changed since it was captured")
                out.copy_(tensor)

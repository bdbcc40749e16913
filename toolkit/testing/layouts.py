"""Tensors in awkward layouts, each inside a buffer of guard bytes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphswitch.graphs.memory import span
from graphswitch.ops.runtime.torch_internals import TorchDispatchMode

GUARD = 256
"""Bytes on each side of a tensor. A stray read of them gives NaN in every floating type, and -1 as an integer."""
_FILL = 0xFF
WRITABLE_LAYOUTS = ("contiguous", "sliced", "transposed", "strided")
LAYOUTS = (*WRITABLE_LAYOUTS, "broadcast")


class Guarded:
    """An unwritten tensor, with the memory around and between its elements."""

    def __init__(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any, shift: int = 0
    ) -> None:
        elements = span(shape, strides)
        self._layout = tuple(shape), tuple(strides), dtype, shift
        nbytes = 2 * GUARD + shift + elements * dtype.itemsize
        self._memory = torch.full((nbytes,), _FILL, dtype=torch.uint8, device=device)
        if self._memory.is_cpu:  # only there may the tensor be off its dtype's alignment
            flat = torch.frombuffer(self._memory.numpy(), dtype=dtype, count=elements, offset=GUARD + shift)
        else:
            flat = self._memory[GUARD + shift : -GUARD].view(dtype)
        self.tensor = flat.as_strided(tuple(shape), tuple(strides))

    def guards_intact(self) -> bool:
        """In a copy of the memory, the tensor's own bytes are filled in again. All of it must then be the fill."""
        shape, strides, dtype, shift = self._layout
        unbroadcast = [min(size, 1) if stride == 0 else size for size, stride in zip(shape, strides, strict=True)]
        byte_strides = [stride * dtype.itemsize for stride in strides]
        memory = self._memory.clone()
        memory.as_strided((*unbroadcast, dtype.itemsize), (*byte_strides, 1), GUARD + shift).fill_(_FILL)
        return bool((memory == _FILL).all())


def aligned_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy on the CPU, made bytewise, because torch's own kernels may assume aligned elements."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype)
    _bytes(copy).copy_(_bytes(tensor))
    return copy


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((*tensor.shape, 1), (*tensor.stride(), 1)).view(torch.uint8)


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(_bytes(a).cpu(), _bytes(b).cpu())


def guarded_copy(values: Tensor, shift: int, device: str) -> Guarded:
    """The same values and strides, starting `shift` bytes past an aligned address."""
    guarded = Guarded(values.shape, values.stride(), values.dtype, device, shift)
    unbroadcast = tuple(slice(1) if stride == 0 else slice(None) for stride in values.stride())
    _bytes(guarded.tensor[unbroadcast]).copy_(_bytes(values[unbroadcast]))
    return guarded


def arrange(values: Tensor, layout: str) -> Tensor:
    """A copy in one of LAYOUTS. A broadcast copy repeats the first row."""
    if layout == "contiguous" or values.ndim == 0:
        return values.clone(memory_format=torch.contiguous_format)
    if layout == "broadcast":
        return values[:1].clone().expand_as(values)
    if layout == "transposed":
        return values.transpose(0, -1).clone(memory_format=torch.contiguous_format).transpose(0, -1)
    *outer, width = values.shape
    wider = values.new_empty(*outer, 2 * width + 3)
    view = wider[..., 1 : width + 1] if layout == "sliced" else wider[..., : 2 * width : 2]
    return view.copy_(values)


class GuardedAllocations(TorchDispatchMode):
    """While active, the tensors that `torch.empty` and its relatives make lie between guard bytes."""

    _EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")

    def __init__(self, device: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self.made: list[Guarded] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ not in self._EMPTY or result.device.type != self._device or result.numel() == 0:
            return result
        self.made.append(Guarded(result.shape, result.stride(), result.dtype, result.device))
        return self.made[-1].tensor

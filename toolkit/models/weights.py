"""Notices writes to the weights of a model that someone else owns."""

import ctypes
import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor

from graphswitch.eager.cpu import tune_for
from graphswitch.ops.runtime.torch_internals import write_count

from .checksum import checksums

_CACHE_LINE = 64  # bytes


class WatchedWeights:
    """A model's tensors. Unless they are borrowed, nobody writes to them."""

    def __init__(self, tensors: Iterable[Tensor], is_borrowed: bool) -> None:
        self._given, self._is_borrowed = list(tensors), is_borrowed

    def values(self) -> bytes:
        return digest(checksums(self._tensors)) if self._is_borrowed else b""

    def marks(self) -> object:
        """torch counts all writes but those through `.data`. Of those, this sees the ones that reach a first line."""
        if not self._is_borrowed:
            return None
        return list(map(write_count, self._counted)), b"".join(self._first_lines)

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return _distinct(self._given)

    @cached_property
    def _counted(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors if not tensor.is_inference()]

    @cached_property
    def _first_lines(self) -> list[Any]:
        return [_first_line(tensor) for tensor in self._tensors if tensor.is_cpu and tensor.numel()]


def _distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Tied weights count once."""
    return list({(tensor.data_ptr(), tensor.nbytes): tensor for tensor in tensors}.values())


def prepared_bytes(tensors: Iterable[Tensor]) -> int:
    """The size of a model's weights. If that makes it worth while, the kernels are tuned."""
    weights = _distinct(tensors)
    tune_for(weights)
    return sum(weight.nbytes for weight in weights)


def digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()


def _first_line(tensor: Tensor) -> Any:
    """A live view of the tensor's first cache line."""
    room = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
    return (ctypes.c_char * min(_CACHE_LINE, room, tensor.nbytes)).from_address(tensor.data_ptr())

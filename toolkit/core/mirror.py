"""Arrays on the host with their copies on a device, and transfers that the host does not wait for."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.ops.runtime.integers import ceil_div, round_up

from .step_sizes import is_async_device

_WORD, _LINE = 8, 64  # bytes


class Field(NamedTuple):
    """One of a mirror's arrays."""

    row_shape: tuple[int, ...] = ()
    padding: float | None = 0  # what a padding row holds; None leaves the row as it is
    dtype: torch.dtype = torch.int64


class Mirror:
    """Named arrays in one block of memory, so that one transfer uploads every change. On the CPU there is no copy.

    An upload is of whole 8-byte words, so an array that the device writes to must be of int64.

    Attributes:
        host: the arrays as NumPy's. After a direct write to one, call `mark`.
        tensors: the arrays on the device.
    """

    def __init__(self, fields: Mapping[str, Field], rows: int, device: torch.device) -> None:
        self._fields, self._is_async_device = fields, is_async_device(device)
        self._changed: list[Any] = []  # runs of words
        self._bytes: dict[str, slice] = {}
        end = 0
        for name, field in fields.items():
            size = rows * math.prod(field.row_shape) * field.dtype.itemsize
            self._bytes[name] = slice(end, end + size)
            end += round_up(size, _LINE)

        def views_of(memory: Tensor) -> dict[str, Tensor]:
            as_bytes = memory.view(torch.uint8)
            return {
                name: as_bytes[self._bytes[name]].view(field.dtype).view(rows, *field.row_shape)
                for name, field in fields.items()
            }

        with outside_inference_mode():
            self._words = np.zeros(end // _WORD, np.int64)
            on_host = torch.from_numpy(self._words)
            self._memory = on_host.to(device, copy=self._is_async_device)
            self.host: dict[str, Any] = {name: tensor.numpy() for name, tensor in views_of(on_host).items()}
            self.tensors = views_of(self._memory)

    def write(self, row: int, **values: Any) -> None:
        for name, value in values.items():
            self.host[name][row] = value
            self.mark(name, row)

    def write_lists(self, row: int, **lists: Sequence[float]) -> None:
        """Each goes at the start of its array's row, and -1 after it."""
        for name, values in lists.items():
            array = self.host[name][row]
            array[: len(values)] = values
            array[len(values) :] = -1
            self.mark(name, row)

    def write_padding(self, row: int) -> None:
        self.write(row, **{name: field.padding for name, field in self._fields.items() if field.padding is not None})

    def mark(self, name: str, row: int, columns: range | None = None) -> None:
        """Say that the host's copy of a row, or of those columns of it, has changed."""
        if not self._is_async_device or not (array := self.host[name]).size:
            return
        row_start = self._bytes[name].start + row * array.strides[0]
        if columns is None:
            start, end = row_start, row_start + array.strides[0]
        else:
            start, end = row_start + columns.start * array.itemsize, row_start + columns.stop * array.itemsize
        self._changed.append(np.arange(start // _WORD, ceil_div(end, _WORD)))

    def upload(self) -> None:
        if self._changed:
            places = np.concatenate(self._changed)
            packed = torch.from_numpy(np.stack([places, self._words[places]])).pin_memory()
            self._memory.index_copy_(0, *packed.to(self._memory.device, non_blocking=True))
            self._changed = []


class Download:
    """A copy of a tensor as it is after the work that has been queued so far, whatever is queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._done = tensor.to("cpu", non_blocking=True, copy=True), torch.cuda.Event()
        self._done.record(torch.cuda.current_stream(tensor.device))

    def wait(self) -> Tensor:
        self._done.synchronize()
        return self._copy

"""Arrays on the host with their copies on a device, and transfers that the host does not wait for."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.ops.runtime.integers import ceil_div, round_up

from .step_sizes import is_async_device

_WORD, _LINE = 8, 64  # bytes


class Mirror:
    """Named arrays in one block of memory, so that one transfer uploads every change. On the CPU there is no copy.

    An upload is of whole 8-byte words, so an array that the device writes to must be of int64.
    """

    def __init__(self, arrays: Mapping[str, tuple[tuple[int, ...], torch.dtype]], device: torch.device) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in arrays.values()]
        *starts, end = np.cumsum([0, *(round_up(size, _LINE) for size in sizes)]).tolist()
        self._starts, self.is_async_device = dict(zip(arrays, starts, strict=True)), is_async_device(device)
        self._changed: list[Any] = []  # runs of words

        def carved(memory: Tensor) -> dict[str, Tensor]:
            parts = (memory.view(torch.uint8)[start : start + size] for start, size in zip(starts, sizes, strict=True))
            kinds = zip(arrays.items(), parts, strict=True)
            return {name: part.view(dtype).view(shape) for (name, (shape, dtype)), part in kinds}

        with outside_inference_mode():
            self._words = np.zeros(end // _WORD, np.int64)
            self._memory = (host := torch.from_numpy(self._words)).to(device, copy=self.is_async_device)
            self.host: dict[str, Any] = {name: tensor.numpy() for name, tensor in carved(host).items()}
            self.tensors = carved(self._memory)

    def mark(self, name: str, row: int, columns: range | None = None) -> None:
        """The host's copy of a row, or of those columns of it, has changed."""
        if self.is_async_device and (array := self.host[name]).size:
            begin = self._starts[name] + row * array.strides[0]
            end = begin + (array.strides[0] if columns is None else columns.stop * array.itemsize)
            begin += 0 if columns is None else columns.start * array.itemsize
            self._changed.append(np.arange(begin // _WORD, ceil_div(end, _WORD)))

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

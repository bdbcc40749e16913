"""Builds a CUDA C kernel at its first use, and launches it."""

from functools import cache
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch
from torch import Tensor

from graphswitch.ops.runtime.integers import ceil_div

OPTIONS = ("--std=c++17", "--fmad=false")  # the definitions round after a multiply, so the kernels must too
SLICE = 4096
"""The tokens of the vocabulary that one block takes, where a row is shared between blocks. As in block.cuh."""

_HEADERS = ("view.cuh", "block.cuh", "state.cuh")
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int64: 3}
# The struct View of view.cuh.
_VIEW = np.dtype([("data", np.uint64), ("shape", np.int64, 3), ("stride", np.int64, 3), ("dtype", np.int64)])


def source_of(stem: str) -> str:
    """Headers are pasted in, since CuPy's disk cache is keyed on the source alone."""
    return "\n".join(Path(__file__).with_name(name).read_text() for name in (*_HEADERS, f"{stem}.cu"))


@cache
def _kernel(stem: str, name: str) -> Any:
    return cupy.RawKernel(source_of(stem), name, OPTIONS)


def launch(stem: str, name: str, grid: tuple[int, ...], threads: int, *arguments: Tensor | float) -> None:
    """Tensors arrive as `View`s, integers as `i64` and floats as `double`. The first argument's device is used."""
    if 0 in grid:
        return
    assert isinstance(arguments[0], Tensor)
    device = arguments[0].device
    with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(_TorchStream(device)):
        _kernel(stem, name)(grid, (threads,), tuple(map(_by_value, arguments)))


def slices_of(logits: Tensor) -> tuple[int, int]:
    """The grid with one block for each slice of each row."""
    return len(logits), ceil_div(logits.shape[1], SLICE)


def threads_for(items: int) -> int:
    """Whole warps, with about 16 items for each thread."""
    return min(max(ceil_div(items, 512), 2), 32) * 32


class _TorchStream:
    def __init__(self, device: torch.device) -> None:
        self._handle = torch.cuda.current_stream(device).cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def _by_value(argument: Tensor | float) -> Any:
    if not isinstance(argument, Tensor):
        return np.float64(argument) if isinstance(argument, float) else np.int64(argument)
    unused = (0,) * (3 - argument.ndim)
    view = argument.data_ptr(), (*argument.shape, *unused), (*argument.stride(), *unused), _DTYPES[argument.dtype]
    return np.array([view], _VIEW)

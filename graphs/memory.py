"""Large buffers that go back to the system when they die, and their sharing between recordings."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from graphswitch.ops.runtime.integers import round_up

from .interrupts import outside_inference_mode

_LARGE = 1 << 18  # bytes
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def mmap_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, is_filled: bool = False) -> Tensor:
    """Unwritten. On the CPU it is mapped, since malloc may keep what is freed. Raises MemoryError.

    If it `is_filled` at once, its pages are had together, which is quicker than one by one.
    """
    size = math.prod(shape) * dtype.itemsize
    try:
        with outside_inference_mode():  # later calls, outside inference mode, must be able to write it
            if device.type != "cpu" or not size:
                return torch.empty(*shape, dtype=dtype, device=device)
            flags = mmap.MAP_PRIVATE | (getattr(mmap, "MAP_POPULATE", 0) if is_filled else 0)
            return torch.frombuffer(mmap.mmap(-1, size, flags), dtype=dtype).view(*shape).detach()
    except (OSError, OverflowError, torch.OutOfMemoryError) as error:
        raise MemoryError(f"{size:,} more bytes cannot be had on {device}") from error


def release_pages(storage: torch.UntypedStorage) -> None:
    """Give back the whole pages within a storage that will not be read again, though its mapping lives on."""
    start = round_up(storage.data_ptr(), mmap.PAGESIZE)
    size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def release_heap() -> None:
    """glibc seldom reuses the hole that an aligned tensor leaves, so a long run of them would stay in memory."""
    if _trim is not None:
        _trim(0)


class Slabs:
    """The large outputs of CPU recordings that never run at the same time. Each lasts while a recording uses it."""

    def __init__(self) -> None:
        self._slabs: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by address

    @property
    def nbytes(self) -> int:
        return sum(len(slab) for ref in self._slabs.valuerefs() if (slab := ref()) is not None)  # from any thread

    def lend(self, taken: dict[int, Tensor], size: int) -> int:
        """The address of the smallest that will do and is not among those that a recording has `taken`, or 0."""
        if size < _LARGE:
            return 0
        fitting = (slab for address, slab in self._slabs.items() if len(slab) >= size and address not in taken)
        if (slab := min(fitting, key=len, default=None)) is None:
            slab = mmap_empty([size], torch.uint8, torch.device("cpu"))
        taken[slab.data_ptr()] = self._slabs[slab.data_ptr()] = slab
        return slab.data_ptr()

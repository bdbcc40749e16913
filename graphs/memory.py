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

_MIN_SLAB_BYTES = 1 << 18
_MIN_MAPPED_BYTES = 1 << 25  # from here on, malloc always takes new pages
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory a tensor covers, from its first element to its last."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


def mmap_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, is_filled: bool = False) -> Tensor:
    """As `torch.empty`. On the CPU the memory is mapped, since malloc may keep what is freed. Raises MemoryError.

    `is_filled` says that the caller writes all of it at once. Its pages are then faulted in together, which is quicker.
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


def huge_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.empty`, for a result that is filled at once. Small pages take longer to fault in than to fill."""
    tensor = torch.empty(*shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _MIN_MAPPED_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(tensor.untyped_storage(), mmap.MADV_HUGEPAGE)
    return tensor


def release_pages(storage: torch.UntypedStorage) -> None:
    """Give back the whole pages within a storage that will not be read again, though its mapping lives on."""
    _advise(storage, mmap.MADV_DONTNEED)


def _advise(storage: torch.UntypedStorage, advice: int) -> None:
    start = round_up(storage.data_ptr(), mmap.PAGESIZE)
    size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


def release_heap() -> None:
    """glibc seldom reuses the hole that an aligned tensor leaves, so many such holes would stay in memory."""
    if _malloc_trim is not None:
        _malloc_trim(0)


class Slabs:
    """The large outputs of CPU recordings that never run at the same time. Each lasts while a recording uses it."""

    def __init__(self) -> None:
        self._slabs: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by address

    @property
    def nbytes(self) -> int:
        return sum(len(slab) for ref in self._slabs.valuerefs() if (slab := ref()) is not None)  # from any thread

    def lend(self, taken: dict[int, Tensor], size: int) -> int:
        """The address of a slab of at least this size, or 0 if the size is too small for one.

        It is the smallest that the recording has not yet `taken`, and is added to those.
        """
        if size < _MIN_SLAB_BYTES:
            return 0
        fitting = (slab for address, slab in self._slabs.items() if len(slab) >= size and address not in taken)
        if (slab := min(fitting, key=len, default=None)) is None:
            slab = mmap_empty([size], torch.uint8, torch.device("cpu"))
        taken[slab.data_ptr()] = self._slabs[slab.data_ptr()] = slab
        return slab.data_ptr()

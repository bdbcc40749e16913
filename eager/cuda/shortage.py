"""Errors that say nothing about the work itself, since it may well succeed once there is room."""

import errno
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_RETRIES = 2
_WORDS = ("out of memory", "out_of_memory", "alloc_failed")  # Triton's, the driver's and cuBLAS's


def is_shortage(error: BaseException) -> bool:
    """Of memory or of disk space. CuPy's is a MemoryError."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(w in str(error).lower() for w in _WORDS)


def with_room(work: Callable[[], T]) -> T:
    """After a shortage, torch gives back the memory that it keeps spare, and the work is done again."""
    for _ in range(_RETRIES):
        try:
            return work()
        except Exception as error:
            if not is_shortage(error) or torch.cuda.is_current_stream_capturing():
                raise
        torch.cuda.empty_cache()
    return work()


def summary(error: BaseException) -> str:
    """A compiler's last line is the one that says what is wrong."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"

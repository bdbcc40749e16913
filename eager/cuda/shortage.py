"""Out-of-memory and out-of-disk errors. They say nothing about the work, which may succeed once there is room."""

import errno
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_RETRIES = 2
_WORDS = ("out of memory", "out_of_memory", "alloc_failed")  # in the errors of Triton, the driver and cuBLAS


def is_shortage(error: BaseException) -> bool:
    """Whether the error is a lack of memory or of disk space. CuPy raises MemoryError."""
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
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1]}"

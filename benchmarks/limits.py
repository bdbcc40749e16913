"""How fast these threads can read memory, and multiply and add. No engine can beat either."""

import ctypes
import mmap
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

_BYTES = 2**29


class _Pattern(NamedTuple):
    """A way to read memory."""

    streams: int  # for each thread
    prefetch_bytes: int = 0
    non_temporal: bool = False  # whether the prefetch bypasses the caches


_PATTERNS = [
    _Pattern(1),
    _Pattern(4),
    _Pattern(8),
    _Pattern(1, 2048),
    _Pattern(1, 2048, non_temporal=True),
    _Pattern(4, 1024),
    _Pattern(8, 512, non_temporal=True),
]
_PASSES = 8


class Limits:
    def __init__(self, threads: int, folder: Path) -> None:
        source, library = Path(__file__).with_suffix(".cpp"), folder / "limits.so"
        options = "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"
        subprocess.run(["c++", *options, source, "-o", library], check=True)
        self._native, self._threads = ctypes.CDLL(str(library)), threads
        self._native.multiply_add.restype = ctypes.c_double
        pages = mmap.mmap(-1, _BYTES, flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(pages, np.uint8)
        self._memory[:] = 1

    def bytes_a_second(self) -> float:
        """With the best of the patterns."""
        return _BYTES / min(map(self._seconds_to_read, _PATTERNS))

    def _seconds_to_read(self, pattern: _Pattern) -> float:
        address, size = ctypes.c_void_p(self._memory.ctypes.data), ctypes.c_int64(_BYTES)
        prefetch_bytes = ctypes.c_int64(pattern.prefetch_bytes)
        start = time.perf_counter()
        for _ in range(_PASSES):
            self._native.read_memory(
                address, size, self._threads, pattern.streams, prefetch_bytes, pattern.non_temporal
            )
        return (time.perf_counter() - start) / _PASSES

    def flops(self) -> float:
        start = time.perf_counter()
        done: float = self._native.multiply_add(ctypes.c_int64(10**8), self._threads)
        return 2 * done / (time.perf_counter() - start)

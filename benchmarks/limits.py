"""How fast these threads can read memory, and multiply and add. No engine can beat either."""

import ctypes
import mmap
import subprocess
import time
from pathlib import Path

import numpy as np

_BYTES = 2**29
_WAYS = [
    (1, 0, False),
    (4, 0, False),
    (8, 0, False),
    (1, 2048, False),
    (1, 2048, True),
    (4, 1024, False),
    (8, 512, True),
]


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
        """The best of several ways of reading: streams, how far to fetch ahead, and whether to bypass the caches."""
        address, seconds = ctypes.c_void_p(self._memory.ctypes.data), []
        for streams, lead, once in _WAYS:
            start = time.perf_counter()
            for _ in range(8):
                self._native.read_memory(
                    address, ctypes.c_int64(_BYTES), self._threads, streams, ctypes.c_int64(lead), once
                )
            seconds.append((time.perf_counter() - start) / 8)
        return _BYTES / min(seconds)

    def flops(self) -> float:
        start = time.perf_counter()
        done: float = self._native.multiply_add(ctypes.c_int64(10**8), self._threads)
        return 2 * done / (time.perf_counter() - start)

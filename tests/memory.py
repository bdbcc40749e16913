"""How much memory this process holds, on Linux with glibc."""

import ctypes
import re
from pathlib import Path

LIBC = ctypes.CDLL(None)
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MALLINFO2 = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class HeapCounts(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in MALLINFO2.split())


def keep_no_slack():
    """Left to itself, malloc raises these limits, and then keeps many megabytes of freed memory for each thread."""
    for limit in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        assert LIBC.mallopt(limit, 128 * 1024)


def resident_megabytes():
    """Without the heap's free pages, and without mapped files, whose pages come and go as the system likes."""
    LIBC.malloc_trim(0)
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def allocated_megabytes():
    """What malloc has handed out and not had back, even if it was never touched."""
    counts = ctypes.CFUNCTYPE(HeapCounts)(("mallinfo2", LIBC))()
    return (counts.hblkhd + counts.uordblks) / 2**20

"""How fast a device's memory can be read, which is the limit on a decode step."""

import time
from functools import cache

import torch

from .checksum import checksums

_BYTES = 2**29  # which outgrow the caches
_TRIALS = 7


@cache
def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, at best. A checksum reads each byte once, on every thread, and does little else."""
    memory, seconds = torch.ones(_BYTES * (1 if device.type == "cpu" else 4), dtype=torch.uint8, device=device), []
    for _ in range(_TRIALS):
        start = time.perf_counter()
        checksums([memory])
        seconds.append(time.perf_counter() - start)
    return memory.nbytes / min(seconds)

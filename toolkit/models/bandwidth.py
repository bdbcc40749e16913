"""How fast a device's memory can be read, which is the limit on a decode step."""

import time
from functools import cache

import torch

from .checksum import checksums

_CPU_BYTES, _GPU_BYTES = 2**29, 2**31  # which outgrow the caches
_TRIALS = 7


@cache
def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, at best. A checksum reads each byte once, on every thread, and does little else."""
    memory = torch.ones(_CPU_BYTES if device.type == "cpu" else _GPU_BYTES, dtype=torch.uint8, device=device)
    seconds = []
    for _ in range(_TRIALS):
        start = time.perf_counter()
        checksums([memory])
        seconds.append(time.perf_counter() - start)
    return memory.nbytes / min(seconds)

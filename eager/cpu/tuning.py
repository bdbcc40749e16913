"""Finds this machine's fastest way to read weights. Every way gives the same bits, so a bad choice costs only time."""

import hashlib
import json
import os
import platform
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import cycle
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch

from graphswitch.ops import Dense, Quantised

_INPUTS, _OUTPUTS = 1024, 4096  # of a matrix that one trial reads
_MATRICES = 24  # which together outgrow the caches
_ONE = 0x3F80  # in bfloat16
_ROUNDS = 24
_CLEAR_GAIN = 1.02  # less is noise, and the default stays


class Tuning(NamedTuple):
    """As in tuning.h."""

    streams: int = 4
    bypasses_caches: bool = False
    lead: int = 1024
    quantised_streams: int = 2
    quantised_lead: int = 1024

    def __str__(self) -> str:
        past = ", past the caches" if self.bypasses_caches else ""
        dense, quantised = _way(self.streams, self.lead), _way(self.quantised_streams, self.quantised_lead)
        return f"{dense}{past}; if quantised, {quantised}"


def _way(streams: int, lead: int) -> str:
    return f"{'1 stream' if streams == 1 else f'{streams} streams'} fetched {lead:,} bytes ahead"


DENSE = ((4, False, 1024), (4, False, 512), (4, True, 512), (4, True, 1024), (1, False, 2048), (1, True, 2048))
QUANTISED = ((2, 1024), (2, 512), (2, 2048), (4, 512), (1, 2048), (1, 4096))


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def cache_file(kernels: ModuleType) -> Path:
    """Machines may share a home folder, so the name covers all that the choice depends on."""
    facts = version("graphswitch"), cpu_name(), kernels.__name__, kernels.thread_count(), DENSE, QUANTISED
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "graphswitch")  # noqa: PTH111
    return folder / f"tuning-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json"


def best_tuning(kernels: ModuleType) -> Tuning:
    """The cached choice. Without one that can be read, it is timed now, and cached if that can be done."""
    file = cache_file(kernels)
    with suppress(OSError, ValueError, TypeError, IndexError):
        dense, quantised = json.loads(file.read_text())
        return Tuning(*DENSE[dense], *QUANTISED[quantised])
    try:
        dense, quantised = _timed(kernels)
    except MemoryError:
        return Tuning()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            json.dump([dense, quantised], draft)
        Path(draft.name).replace(file)
    return Tuning(*DENSE[dense], *QUANTISED[quantised])


def _timed(kernels: ModuleType) -> tuple[int, int]:
    """The places of the winners in DENSE and QUANTISED."""
    matrices = torch.from_numpy(np.full((_MATRICES, _OUTPUTS, _INPUTS), _ONE, np.int16)).view(torch.bfloat16)
    x, tiles, groups = matrices[0, :1], 2 * _OUTPUTS // 16, _INPUTS // 32
    scales = torch.ones(tiles, groups, 16, dtype=torch.float16, device="cpu")
    codes = matrices.view(torch.uint8).view(_MATRICES, tiles, groups, 8, 64)
    dense, quantised = cycle(map(Dense, matrices)), cycle(Quantised(each, scales, 16 * tiles) for each in codes)
    return (
        _fastest(kernels, [Tuning(*way) for way in DENSE], lambda: kernels.linear(x, [next(dense)], False)),
        _fastest(
            kernels,
            [Tuning(*DENSE[0], *way) for way in QUANTISED],
            lambda: kernels.quantised_linear(x, [next(quantised)], False),
        ),
    )


def _fastest(kernels: ModuleType, tunings: Sequence[Tuning], product: Callable[[], object]) -> int:
    seconds: list[list[float]] = [[] for _ in tunings]
    for _ in range(_ROUNDS):
        for tuning, times in zip(tunings, seconds, strict=True):
            kernels.tune(*tuning)
            start = time.perf_counter()
            if product() is NotImplemented:
                raise RuntimeError("the kernel declined the product that it is tuned on")
            times.append(time.perf_counter() - start)
    gains = [median(default / own for default, own in zip(seconds[0], times, strict=True)) for times in seconds]
    return gains.index(max(gains)) if max(gains) > _CLEAR_GAIN else 0

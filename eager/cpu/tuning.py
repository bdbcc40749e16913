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
from typing import Any, NamedTuple

import numpy as np
import torch

from graphswitch.ops import Dense, Quantised

_INPUTS, _OUTPUTS = 1024, 4096  # of a matrix that one trial reads
_MATRICES = 24  # which together outgrow the caches
_ONE = 0x3F80  # in bfloat16
_BATCH, _PROMPT = 12, 120  # tokens
_ROWS = 256  # of a matrix, for each thread in a prompt's trial
_ROUNDS = 24
_CLEAR_GAIN = 1.02  # less is noise, and the default stays


class Tuning(NamedTuple):
    """As in tuning.h."""

    streams: int = 4
    level: int = 1
    lead: int = 1024
    quantised_streams: int = 2
    quantised_level: int = 1
    quantised_lead: int = 1024
    groups: bool = False
    broadcasts: bool = True

    def __str__(self) -> str:
        dense, quantised = _way(*self[:3]), _way(*self[3:6])
        batches = "a group of rows at a time" if self.groups else "in order"
        prompts = "through a shared copy where possible" if self.broadcasts else "in place"
        return f"{dense}; if quantised, {quantised}; for batches, {batches}; for prompts, {prompts}"


def _way(streams: int, level: int, lead: int) -> str:
    where = f"into L{level}" if level else "past the caches"
    return f"{'1 stream' if streams == 1 else f'{streams} streams'} fetched {lead:,} bytes ahead, {where}"


# The alternatives for each run of Tuning's fields, with the default first.
DENSE = ((4, 1, 1024), (4, 1, 512), (4, 0, 512), (4, 0, 1024), (4, 2, 2048), (1, 1, 2048), (1, 0, 2048))
QUANTISED = (
    *((2, 1, 1024), (2, 1, 512), (2, 1, 2048), (2, 2, 2048)),
    *((4, 1, 512), (4, 1, 1024), (1, 1, 2048), (1, 1, 4096)),
)
CHOICES: tuple[Sequence[tuple[Any, ...]], ...] = (DENSE, QUANTISED, ((False,), (True,)), ((True,), (False,)))


def tuning_of(places: Sequence[int]) -> Tuning:
    """From a place in each of CHOICES."""
    return Tuning(*(field for ways, place in zip(CHOICES, places, strict=True) for field in ways[place]))


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def cache_file(kernels: ModuleType) -> Path:
    """Machines may share a home folder, so the name covers all that the choice depends on."""
    facts = version("graphswitch"), cpu_name(), kernels.__name__, kernels.thread_count(), CHOICES
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "graphswitch")  # noqa: PTH111
    return folder / f"tuning-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json"


def best_tuning(kernels: ModuleType) -> Tuning:
    """The cached choice. Without one that can be read, it is timed now, and cached if that can be done."""
    file = cache_file(kernels)
    with suppress(OSError, ValueError, TypeError, IndexError):
        return tuning_of(json.loads(file.read_text()))
    try:
        places = _timed(kernels)
    except MemoryError:
        return Tuning()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            json.dump(places, draft)
        Path(draft.name).replace(file)
    return tuning_of(places)


def _timed(kernels: ModuleType) -> list[int]:
    """The place of the winner in each of CHOICES."""
    matrices = torch.from_numpy(np.full((_MATRICES, _OUTPUTS, _INPUTS), _ONE, np.int16)).view(torch.bfloat16)
    x, tiles, groups = matrices[0, :1], 2 * _OUTPUTS // 16, _INPUTS // 32
    scales = torch.ones(tiles, groups, 16, dtype=torch.float16, device="cpu")
    codes = matrices.view(torch.uint8).view(_MATRICES, tiles, groups, 8, 64)
    dense, quantised = cycle(map(Dense, matrices)), cycle(Quantised(each, scales, 16 * tiles) for each in codes)
    batch, prompt, rows = matrices[0, :_BATCH], matrices[0, :_PROMPT], _ROWS * kernels.thread_count()
    products = (
        lambda: kernels.linear(x, [next(dense)], False),
        lambda: kernels.quantised_linear(x, [next(quantised)], False),
        lambda: kernels.linear(batch, [Dense(next(dense).matrix[: 4 * rows])], False),
        lambda: kernels.linear(prompt, [Dense(next(dense).matrix[:rows])], False),
    )
    places = [0] * len(CHOICES)
    for choice, (ways, product) in enumerate(zip(CHOICES, products, strict=True)):
        tunings = [tuning_of([*places[:choice], place, *places[choice + 1 :]]) for place in range(len(ways))]
        places[choice] = _fastest(kernels, tunings, product)
    return places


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

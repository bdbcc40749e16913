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
_DRAFTS, _BATCH, _PROMPT = 5, 16, 120  # tokens
_ROWS = 256  # of a matrix, for each thread in a prompt's trial
_ROUNDS = 24
_MIN_GAIN = 1.02  # less is noise, and the default stays
# Weights that go past the caches leave the rest of a step there, which a trial cannot see. Small models gain most.
_UNSEEN_GAIN = 1.03


class Tuning(NamedTuple):
    """As in tuning.h."""

    streams: int = 4
    cache_level: int = 1
    prefetch_bytes: int = 1024
    quantised_streams: int = 2
    quantised_cache_level: int = 1
    quantised_prefetch_bytes: int = 1024
    batches: int = 0
    broadcasts: bool = True

    @property
    def streamed(self) -> int:
        """How many of the two kinds of weight go past the caches."""
        return (self.cache_level == 0) + (self.quantised_cache_level == 0)

    def __str__(self) -> str:
        dense = _in_words(self.streams, self.cache_level, self.prefetch_bytes)
        quantised = _in_words(self.quantised_streams, self.quantised_cache_level, self.quantised_prefetch_bytes)
        batches = ("in order", "a group of rows at a time", "a group of rows at a time, in one stream")[self.batches]
        prompts = "through a shared copy where possible" if self.broadcasts else "in place"
        return f"{dense}; if quantised, {quantised}; for batches, {batches}; for prompts, {prompts}"


def _in_words(streams: int, cache_level: int, prefetch_bytes: int) -> str:
    count = "1 stream" if streams == 1 else f"{streams} streams"
    where = f"into L{cache_level}" if cache_level else "past the caches"
    return f"{count} fetched {prefetch_bytes:,} bytes ahead, {where}"


# The alternatives for each group of Tuning's fields, with the default first.
DENSE = ((4, 1, 1024), (4, 1, 512), (4, 1, 2048), (4, 0, 512), (4, 0, 1024), (4, 2, 2048), (1, 1, 2048), (1, 0, 2048))
QUANTISED = (
    (2, 1, 1024),
    (2, 1, 512),
    (2, 1, 2048),
    (2, 2, 2048),
    (4, 1, 512),
    (4, 1, 1024),
    (1, 1, 2048),
    (1, 1, 4096),
    (1, 0, 4096),
)
_BATCHES = (0,), (1,), (2,)
_BROADCASTS = (True,), (False,)
CHOICES: tuple[Sequence[tuple[Any, ...]], ...] = (DENSE, QUANTISED, _BATCHES, _BROADCASTS)


def tuning_of(indices: Sequence[int]) -> Tuning:
    """The tuning that takes the alternative of that index in each of CHOICES."""
    return Tuning(*(field for ways, index in zip(CHOICES, indices, strict=True) for field in ways[index]))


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
        indices = _timed(kernels)
    except MemoryError:
        return Tuning()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            json.dump(indices, draft)
        Path(draft.name).replace(file)
    return tuning_of(indices)


def _timed(kernels: ModuleType) -> list[int]:
    """The index of the winner in each of CHOICES."""
    matrices = torch.from_numpy(np.full((_MATRICES, _OUTPUTS, _INPUTS), _ONE, np.int16)).view(torch.bfloat16)
    steps, tiles, groups = (matrices[0, :1], matrices[0, :_DRAFTS]), 2 * _OUTPUTS // 16, _INPUTS // 32
    scales = torch.ones(tiles, groups, 16, dtype=torch.float16, device="cpu")
    codes = matrices.view(torch.uint8).view(_MATRICES, tiles, groups, 8, 64)
    dense = cycle(map(Dense, matrices))
    quantised = cycle(Quantised(each, scales, outputs=16 * tiles) for each in codes)
    # Weights that are multiplied as bf16 pairs have only one way for batches and prompts.
    widened = matrices.view(torch.float16) if kernels.__name__.endswith("bf16") else matrices
    batch, prompt, rows = widened[0, :_BATCH], widened[0, :_PROMPT], _ROWS * kernels.thread_count()
    matmuls = (  # one for each of CHOICES
        lambda: [kernels.linear(x, [next(dense)], False) for x in steps],
        lambda: [kernels.quantised_linear(x, [next(quantised)], False) for x in steps],
        lambda: [kernels.linear(batch, [Dense(next(dense).matrix[: 4 * rows].view(batch.dtype))], False)],
        lambda: [kernels.linear(prompt, [Dense(next(dense).matrix[:rows].view(prompt.dtype))], False)],
    )
    indices = [0] * len(CHOICES)
    for choice, (ways, matmul) in enumerate(zip(CHOICES, matmuls, strict=True)):
        tunings = [tuning_of([*indices[:choice], index, *indices[choice + 1 :]]) for index in range(len(ways))]
        indices[choice] = _fastest(kernels, tunings, matmul)
    return indices


def _fastest(kernels: ModuleType, tunings: Sequence[Tuning], matmul: Callable[[], list[object]]) -> int:
    seconds: list[list[float]] = [[] for _ in tunings]
    for _ in range(_ROUNDS):
        for tuning, times in zip(tunings, seconds, strict=True):
            kernels.tune(*tuning)
            start = time.perf_counter()
            if any(result is NotImplemented for result in matmul()):
                raise RuntimeError("the kernel declined the matmul that it is tuned on")
            times.append(time.perf_counter() - start)
    gains = [median(default / own for default, own in zip(seconds[0], times, strict=True)) for times in seconds]
    gains = [gain * _UNSEEN_GAIN**tuning.streamed for gain, tuning in zip(gains, tunings, strict=True)]
    return gains.index(max(gains)) if max(gains) > _MIN_GAIN * gains[0] else 0

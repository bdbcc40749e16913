"""Buckets of static buffers, the recordings made on them, and when those are dropped."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from graphswitch.ops.runtime.integers import round_up
from graphswitch.ops.runtime.scope import Scope

from .cpu import CpuRecording
from .cuda import CudaRecording
from .interrupts import outside_inference_mode
from .memory import Slabs
from .recording import Recording

BACK_ENDS: dict[str, type[Recording]] = {"cpu": CpuRecording, "cuda": CudaRecording}
MAX_IDLE_BUCKETS = 256


def padded_rows(rows: int) -> int:
    """1, 2, 4, 6, ... 16, 20, ... 32, 40, ...: a padding row costs as much as a real one, so the steps are fine."""
    step = 1 << max(1, (rows - 1).bit_length() - 3)
    return rows if rows < 2 else round_up(rows, step)


class Bucket:
    """Static buffers, with the recordings that work on them. It has one user at a time."""

    def __init__(self, key: Hashable, buffers: Sequence[Tensor], slabs: Slabs) -> None:
        self.key, self.buffers, self._slabs = key, buffers, slabs
        self.recordings: dict[Hashable, Any] = {}
        self.memory = {(held := buffer.untyped_storage()).data_ptr(): held.nbytes() for buffer in buffers}

    @property
    def nbytes(self) -> int:
        """The bytes of its recordings. Its buffers lie in `memory`, which other buckets may share."""
        return sum(recording.nbytes for recording in list(self.recordings.values()))

    def run(self, name: Hashable, function: Callable[[], Any], scope: Scope) -> Any:
        """Replay one of our own functions, or run and record it. The result lasts until the runner's next."""
        recording: Recording | None = self.recordings.get(name)
        if recording is not None and not recording.is_current():
            recording = None
        if scope.audit is not None:
            return scope.audit.in_place_of(recording if recording and not recording.problem else None, function)
        if recording is None:
            recording = self.recordings[name] = record(function, scope, self.buffers[0].device, self._slabs)
            if recording.problem is None:
                scope.count("captures")
                return recording.result
            result, recording.result = recording.result, None
        elif recording.problem is None:
            recording.replay(scope)
            return recording.result
        else:
            result = function()
        scope.fall_back(f"a step cannot be captured, because {recording.problem}; it runs op by op")
        return result


def record(function: Callable[[], Any], scope: Scope, device: torch.device, slabs: Slabs | None = None) -> Recording:
    """Our own functions come with `slabs`. They are trusted, and their recordings take turns."""
    return BACK_ENDS[device.type](function, scope, device, slabs)


class Runner:
    """The buckets of one model or one function. Threads that need the same bucket at once get one each."""

    def __init__(self) -> None:
        self._idle: list[Bucket] = []  # least recently used first
        self._buckets: WeakSet[Bucket] = WeakSet()
        self._anchor: Hashable = None
        self._slabs = Slabs()
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            buffers = {address: size for bucket in self._idle for address, size in bucket.memory.items()}
            return self._slabs.nbytes + sum(buffers.values()) + sum(bucket.nbytes for bucket in self._idle)

    def lease(self, key: Hashable, make_buffers: Callable[[], Sequence[Tensor]]) -> Bucket:
        """A bucket that is the caller's alone until `release`."""
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index].key == key:
                    return self._idle.pop(index)
            with outside_inference_mode():  # later calls, outside inference mode, must be able to write them
                bucket = Bucket(key, make_buffers(), self._slabs)
            self._buckets.add(bucket)
            return bucket

    def release(self, bucket: Bucket) -> None:
        with self._lock:
            self._idle.append(bucket)
            del self._idle[:-MAX_IDLE_BUCKETS]

    def shrink(self, allowance: int, spared: int = 0) -> None:
        """Drop the least recently used buckets until the rest fit, but not the last `spared` of them."""
        with self._lock:
            while len(self._idle) > spared and self.nbytes > allowance:
                self._idle.pop(0).recordings.clear()

    def anchor(self, anchor: Hashable) -> None:
        """Say where the memory outside the buckets is. If that has changed, every recording is dropped."""
        with self._lock:
            if anchor != self._anchor:
                for bucket in self._buckets:
                    bucket.recordings.clear()
            self._anchor = anchor

"""Buckets of static buffers, the recordings made on them, and when those are dropped."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from graphswitch.ops.scope import Scope

from .cpu import CpuRecording
from .cuda import CudaRecording
from .recording import Recording

BACK_ENDS: dict[str, type[Recording]] = {"cpu": CpuRecording, "cuda": CudaRecording}
MAX_IDLE_BUCKETS = 256
MAX_IDLE_ROWS = 2048  # over all padded buckets, whose recordings hold a few rows of logits for each


def padded_rows(rows: int) -> int:
    """1, 2, 4, 6, ... 16, 20, ... 32, 40, ...: a padding row costs as much as a real one, so the steps are fine."""
    step = 1 << max(1, (rows - 1).bit_length() - 3)
    return rows if rows < 2 else -(-rows // step) * step


def padded_width(width: int) -> int:
    return 1 << (max(width, 2) - 1).bit_length()


class Bucket:
    """Static buffers, with the recordings that work on them. It has one user at a time."""

    def __init__(self, key: Hashable, buffers: Sequence[Tensor]) -> None:
        self.key = key
        self.buffers = buffers
        self.rows = 0  # if it is padded
        self.recordings: dict[Hashable, Any] = {}
        self._extras: dict[Hashable, Tensor] = {}

    def stage(self, tensor: Tensor, fill: float) -> Tensor:
        """A copy of one more input [rows, ...], padded to the bucket's rows, at the address of the last like it."""
        shape = (len(self.buffers[0]), *tensor.shape[1:])
        if (shape, tensor.dtype) not in self._extras:
            with torch.inference_mode(False):
                self._extras[shape, tensor.dtype] = tensor.new_empty(shape)
        return _load(self._extras[shape, tensor.dtype], tensor, fill)

    def run(self, name: Hashable, function: Callable[[], Any], scope: Scope) -> Any:
        """Replay one of our own functions, or run and record it. The result lasts until it is run again."""
        recording: Recording | None = self.recordings.get(name)
        if recording is not None and not recording.is_current():
            recording = None
        if scope.audit is not None:
            return scope.audit.in_place_of(recording if recording and not recording.problem else None, function)
        if recording is None:
            recording = self.recordings[name] = record(function, scope, self.buffers[0].device, trusted=True)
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


def record(function: Callable[[], Any], scope: Scope, device: torch.device, *, trusted: bool) -> Recording:
    return BACK_ENDS[device.type](function, scope, device, trusted=trusted)


class Runner:
    """The buckets of one model or one function. Threads that need the same bucket at once get one each."""

    def __init__(self) -> None:
        self._idle: list[Bucket] = []  # least recently used first
        self._buckets: WeakSet[Bucket] = WeakSet()
        self._anchor: Hashable = None
        self._lock = threading.RLock()

    def lease(self, key: Hashable, make_buffers: Callable[[], Sequence[Tensor]]) -> Bucket:
        """A bucket that is the caller's alone until `release`."""
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index].key == key:
                    return self._idle.pop(index)
            with torch.inference_mode(False):  # later calls, outside inference mode, must be able to write them
                bucket = Bucket(key, make_buffers())
            self._buckets.add(bucket)
            return bucket

    def lease_padded(self, tensors: Sequence[Tensor], fills: Sequence[float]) -> Bucket:
        """A bucket that holds copies of tensors [rows, ...], each padded with its fill at the end of every dim."""
        shapes = [(padded_rows(len(t)), *map(padded_width, t.shape[1:])) for t in tensors]
        key = (*shapes, tensors[0].device)
        bucket = self.lease(key, lambda: [t.new_empty(shape) for t, shape in zip(tensors, shapes, strict=True)])
        bucket.rows = shapes[0][0]
        for buffer, tensor, fill in zip(bucket.buffers, tensors, fills, strict=True):
            _load(buffer, tensor, fill)
        return bucket

    def release(self, bucket: Bucket) -> None:
        with self._lock:
            self._idle.append(bucket)
            while len(self._idle) > MAX_IDLE_BUCKETS or sum(idle.rows for idle in self._idle[:-1]) > MAX_IDLE_ROWS:
                del self._idle[0]

    def anchor(self, anchor: Hashable) -> None:
        """Say where the memory outside the buckets is. If that has changed, every recording is dropped."""
        with self._lock:
            if anchor != self._anchor:
                for bucket in self._buckets:
                    bucket.recordings.clear()
            self._anchor = anchor


def _load(buffer: Tensor, tensor: Tensor, fill: float) -> Tensor:
    if buffer.shape == tensor.shape:
        return buffer.copy_(tensor)
    buffer.fill_(fill)[tuple(map(slice, tensor.shape))] = tensor
    return buffer

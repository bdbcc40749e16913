"""Buckets of static buffers, the captures made on them, and when those are dropped."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import call
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from graphswitch.ops.runtime.integers import round_up
from graphswitch.ops.runtime.scope import Scope

from . import idle
from .cpu import CpuRecording
from .cuda import CudaRecording
from .interrupts import outside_inference_mode
from .memory import Slabs
from .policy import Action, CapturePolicy
from .recording import Recording

BACK_ENDS: dict[str, type[Recording]] = {"cpu": CpuRecording, "cuda": CudaRecording}
MAX_IDLE_BUCKETS = 256
MAX_CAPTURES = 64  # in a bucket, where each adapter and each version of a model has its own


def padded_rows(rows: int) -> int:
    """1, 2, 4, 6, ... 16, 20, ... 32, 40, ...: a padding row costs as much as a real one, so the steps are fine."""
    if rows < 2:
        return rows
    return round_up(rows, 1 << max(1, (rows - 1).bit_length() - 3))


@dataclass
class Capture:
    """What a bucket knows of one step."""

    recording: Recording | None = None
    policy: CapturePolicy = field(default_factory=CapturePolicy)

    @property
    def nbytes(self) -> int:
        return 0 if self.recording is None else self.recording.nbytes


class Bucket:
    """Static buffers, with the captures that work on them. It has one user at a time."""

    def __init__(self, key: Hashable, buffers: Sequence[Tensor], slabs: Slabs) -> None:
        self.key, self.buffers, self._slabs = key, buffers, slabs
        self.captures: dict[Hashable, Any] = {}
        self.last_action: Action | None = None
        storages = (buffer.untyped_storage() for buffer in buffers)
        self.memory = {storage.data_ptr(): storage.nbytes() for storage in storages}

    @property
    def nbytes(self) -> int:
        """The bytes of its captures. Its buffers lie in `memory`, which other buckets may share."""
        return sum(capture.nbytes for capture in list(self.captures.values()))

    def run(
        self,
        signature: Hashable,
        function: Callable[[], Any],
        scope: Scope,
        op_by_op: Callable[[Callable[[], Any]], Any] = call,
        runs_first: int = 0,
    ) -> Any:
        """Replay one of our own functions, or run and capture it. The result lasts until the next run of any bucket.

        Until it has been run `runs_first` times, and whenever it cannot be captured, `op_by_op` runs it.
        """
        capture: Capture | None = self.captures.get(signature)
        # A problem may have gone with the kernels that it was met with, so a stale capture starts afresh.
        if capture is None or (capture.recording is not None and not capture.recording.is_current()):
            capture = Capture(policy=CapturePolicy(runs_first))
        recording = capture.recording
        if scope.audit is not None:
            return scope.audit.in_place_of(None if capture.policy.problem else recording, function)
        self.captures.pop(signature, None)
        self.captures[signature] = capture
        if len(self.captures) > MAX_CAPTURES:
            del self.captures[next(iter(self.captures))]  # the least recently used
        action = self.last_action = capture.policy.action(has_current_capture=recording is not None)
        if recording is not None and action is Action.REPLAY:
            recording.replay(scope)
            return recording.result
        if action is Action.RUN:
            result = op_by_op(function)
        else:
            recording = record(function, scope, self.buffers[0].device, self._slabs)
            capture.policy.note(recording.problem)
            capture.recording = recording
            if recording.problem is None:
                scope.count("captures")
                return recording.result
            result, recording.result = recording.result, None
        if capture.policy.problem is not None and not scope.traits.adapts:
            scope.fall_back(f"a step cannot be captured, because {capture.policy.problem}; it runs op by op")
        return result


def record(function: Callable[[], Any], scope: Scope, device: torch.device, slabs: Slabs | None = None) -> Recording:
    """Our own functions come with `slabs`. They are trusted, and their captures take turns."""
    return BACK_ENDS[device.type](function, scope, device, slabs)


class Buckets:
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
                self._idle.pop(0).captures.clear()

    def clear(self) -> None:
        """Drop every bucket that is not in use."""
        self.shrink(allowance=-1, spared=0)

    def anchor(self, anchor: Hashable) -> None:
        """Say where the memory outside the buckets is. If that has changed, every capture is dropped."""
        with self._lock:
            if anchor != self._anchor:
                for bucket in self._buckets:
                    bucket.captures.clear()
            self._anchor = anchor


class IdleBuckets(Buckets):
    """A user's function's or module's buckets, which count towards the idle limit.

    The newest is spared, or a large function would be captured at every call.
    """

    weight_bytes = 0

    @contextmanager
    def leased(self, key: Hashable, make_buffers: Callable[[], Sequence[Tensor]]) -> Iterator[Bucket]:
        bucket = self.lease(key, make_buffers)
        bytes_before = bucket.nbytes
        try:
            yield bucket
        finally:
            self.release(bucket)
        if bucket.nbytes > bytes_before:
            idle.register(self)
            idle.trim()

    def idle_bytes(self) -> int:
        return self.nbytes

    def shrink(self, allowance: int, spared: int = 1) -> None:
        super().shrink(allowance, spared)

    def free(self) -> None:
        self.clear()

"""`gs.capture`: a user's function of ops, run as a whole."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from graphswitch.ops.runtime.registry import obstacle
from graphswitch.ops.runtime.scope import Scope, active_scope
from graphswitch.ops.runtime.torch_internals import (
    incompatibility,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

from . import idle
from .compiler import Variants
from .definitions import run_or_fall_back
from .identity import PLAIN, describe, layout, placement
from .recording import Recording, is_recording
from .runner import BACK_ENDS, Bucket, Runner, record
from .watch import Watch

F = TypeVar("F", bound=Callable[..., Any])

_LARGE = 1 << 20  # bytes: a weight or a cache, presumably, which is worth using where it lies
_ATTEMPTS = 3  # to get the same recording twice running; the first call may still be setting things up


def capture(function: F) -> F:
    """Run a function of ops as a whole: compiled in `graph`, recorded and replayed in `replay`.

    In other modes, and outside any scope, it is simply called. What cannot be compiled or recorded runs op by
    op, as a fallback whose reason names the line.
    """
    if not callable(function):
        raise TypeError(f"gs.capture takes a function, not {function!r}")
    return cast(F, _Captured(function))


@dataclass
class _Entry:
    """What is known of the function for one kind of arguments."""

    recording: Recording | None = None
    watch: Watch | None = None  # once two recordings have agreed
    problem: str | None = None
    attempts: int = 0
    owners: list[Any] = field(default_factory=list)  # of the ids in the key

    @property
    def nbytes(self) -> int:
        return 0 if self.recording is None else self.recording.nbytes

    def is_replayable(self) -> bool:
        return bool(self.recording and self.watch and self.watch.holds() and self.recording.is_current())


class _Buckets(Runner):
    """A function's buckets, which count towards the idle limit.

    The newest is spared, or a large function would be recorded at every call.
    """

    weight_bytes = 0

    def idle_bytes(self) -> int:
        return self.nbytes

    def shrink(self, allowance: int, spared: int = 1) -> None:
        super().shrink(allowance, spared)

    def free(self) -> None:
        self.shrink(-1, 0)


class _Captured:
    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._variants = Variants(function, self._name)
        self._runner = _Buckets()
        self._large: dict[Hashable, int | None] = {}  # by place and layout, the address; None once that has changed
        self._reachable: set[int] | None = None  # the addresses of the storages that the function itself can reach
        self._writes = True  # until a recording shows otherwise

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self  # as it is when used as a decorator
        return name if is_global else (capture, (self._function,))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._function(*args, **kwargs)
        scope = active_scope()
        if scope is None or is_recording(scope):
            return self._function(*args, **kwargs)
        if scope.observer is None:
            return self._in_mode(scope, args, kwargs)
        with scope.inner(scope.mode, scope.interceptor) as inner:
            inner.observer = None  # a captured function within this one is a part of it in every mode
            result = self._in_mode(inner, args, kwargs)
        scope.observer.returned_from(self._name, (args, kwargs), result)
        return result

    def _in_mode(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not scope.traits.captures or (scope.traits.compiles and scope.audit is not None):
            return self._function(*args, **kwargs)
        if why := incompatibility():
            scope.fall_back(f"{self._name} runs op by op, because {why}")
            return self._function(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        if why := obstacle(leaves) or _unusual(leaves):
            scope.fall_back(f"{self._name} runs op by op, because {why}")
            return self._function(*args, **kwargs)
        if scope.traits.compiles:
            compiled = self._variants.suiting((args, kwargs))
            return run_or_fall_back(compiled, scope, self._name, args, kwargs, partial(self, *args, **kwargs))
        return self._replay(scope, leaves, structure)

    def _replay(self, scope: Scope, leaves: list[Any], structure: Any) -> Any:
        copied = self._to_copy(leaves)
        places = [layout(leaf) if i in copied else describe(leaf, placement) for i, leaf in enumerate(leaves)]
        key = structure, tuple(places), torch.is_grad_enabled(), scope.invariant
        bucket = self._runner.lease(key, lambda: [_like(leaves[i]) for i in copied])
        before = bucket.nbytes
        try:
            entry: _Entry = bucket.recordings.get(None) or self._new_entry(bucket, leaves)
            if entry.problem is not None:
                result = self._call(leaves, structure)
            else:
                static = list(leaves)
                for i, buffer in zip(copied, bucket.buffers, strict=True):
                    static[i] = buffer
                    _once(buffer).copy_(_once(leaves[i]))
                if scope.audit is None:
                    recording = self._run(entry, scope, static, structure)
                    result = recording.result
                else:
                    stored, recording = entry.recording if entry.is_replayable() else None, None
                    result = scope.audit.in_place_of(stored, partial(self._call, static, structure))
                for i in copied:
                    if _was_written(recording, static[i], leaves[i]):
                        _once(leaves[i]).copy_(_once(static[i]))
                result = tree_map_only(Tensor, Tensor.clone, result)
            problem = entry.problem
        finally:
            self._runner.release(bucket)
        if bucket.nbytes > before:
            idle.register(self._runner)
            idle.trim()
        if problem is not None:
            scope.fall_back(f"{self._name} cannot be captured, because {problem}; it runs op by op")
        return result

    def _call(self, leaves: Sequence[Any], structure: Any) -> Any:
        args, kwargs = tree_unflatten(leaves, structure)
        return self._function(*args, **kwargs)

    def _to_copy(self, leaves: Sequence[Any]) -> list[int]:
        """Which arguments go through static buffers. The others are used in place, so their addresses count."""
        storages = {i: leaf.untyped_storage().data_ptr() for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        if self._reachable is None:
            self._note_reachable(self._watch(leaves))
        uses = Counter(storages.values())
        return [
            i
            for i, storage in storages.items()
            # A copy would hide a write from the tensor's other aliases.
            if not (self._writes and (uses[storage] > 1 or storage in (self._reachable or ())))
            and not self._stays_put(i, leaves[i])
        ]

    def _stays_put(self, place: int, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter) or tensor.nbytes < _LARGE:
            return isinstance(tensor, nn.Parameter)
        key = place, layout(tensor)
        if self._large.setdefault(key, tensor.data_ptr()) != tensor.data_ptr():
            self._large[key] = None
        return self._large[key] is not None

    def _new_entry(self, bucket: Bucket, leaves: Sequence[Any]) -> _Entry:
        """It lasts as long as the objects among the arguments do: a method's recordings go with its model."""
        entry = bucket.recordings[None] = _Entry()
        recordings = bucket.recordings
        for leaf in _objects(leaves):
            try:
                entry.owners.append(weakref.ref(leaf, lambda _: recordings.clear()))
            except TypeError:
                entry.owners.append(leaf)
        return entry

    def _run(self, entry: _Entry, scope: Scope, leaves: list[Any], structure: Any) -> Recording:
        """Replay, once two calls in a row have made the same recording. Until then, run and record."""
        if entry.recording is not None and entry.watch is not None:
            if entry.is_replayable():
                entry.recording.replay(scope)
                return entry.recording
            entry.recording, entry.watch, entry.attempts = None, None, 0
        watch = self._watch(leaves)
        self._note_reachable(watch)
        devices = [tensor.device for tensor in (*leaves, *watch.tensors) if isinstance(tensor, Tensor)]
        device = devices[0] if devices and devices[0].type in BACK_ENDS else torch.device("cpu")
        recording = record(partial(self._call, leaves, structure), scope, device)
        footprint, previous = recording.footprint, entry.recording and entry.recording.footprint
        assert footprint is not None
        if others := _objects(tree_leaves(recording.result)):
            recording.refuse(f"it returns a {type(others[0]).__name__}, not tensors in tuples, lists and dicts")
        entry.attempts += 1
        kept_tensors = list(map(id, watch.tensors)) == list(map(id, self._watch(leaves).tensors))
        if previous and previous.calls == footprint.calls and kept_tensors and footprint.is_in_place():
            watch.drop_changed()
            entry.watch = watch
        elif entry.attempts == _ATTEMPTS:
            recording.refuse("it stores tensors, or depends on Python values that change; pass them as tensors")
        entry.problem = recording.problem
        entry.recording = None if entry.problem else recording
        if entry.problem is None:
            self._writes = bool(footprint.written)
            if entry.attempts == 1:
                scope.count("captures")
        return recording

    def _watch(self, leaves: Sequence[Any]) -> Watch:
        return Watch([self._function, *_objects(leaves)])

    def _note_reachable(self, watch: Watch) -> None:
        self._reachable = {tensor.untyped_storage().data_ptr() for tensor in watch.tensors}


def _objects(leaves: Sequence[Any]) -> list[Any]:
    return [leaf for leaf in leaves if not isinstance(leaf, (Tensor, *PLAIN))]


def _unusual(leaves: Sequence[Any]) -> str | None:
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            plain = type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided
            if not plain or leaf.device.type not in BACK_ENDS:
                return f"an argument is a {leaf.layout} {type(leaf).__name__} on {leaf.device.type}"
    return None


def _like(tensor: Tensor) -> Tensor:
    """With the same strides, since they can choose the kernel's path and so its bits."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _once(tensor: Tensor) -> Tensor:
    """Without the repeats of a broadcast, which cannot be written."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor


def _was_written(recording: Recording | None, buffer: Tensor, original: Tensor) -> bool:
    if recording is None or recording.problem is not None or recording.footprint is None:
        return not torch.equal(buffer, original)  # nothing says what it wrote
    return buffer.untyped_storage() in recording.footprint.written

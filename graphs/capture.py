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

from .compiler import Variants
from .definitions import run_or_fall_back
from .identity import PLAIN, describe, layout, placement
from .policy import Action
from .recording import Recording, is_recording
from .runner import BACK_ENDS, Bucket, Capture, IdleBuckets, record
from .watch import Watch

F = TypeVar("F", bound=Callable[..., Any])

_LARGE = 1 << 20  # bytes: a weight or a cache, presumably, which is worth using where it lies
_UNSTEADY = "it stores tensors, or depends on Python values that change; pass them as tensors"


def capture(function: F) -> F:
    """Run a function of ops as a whole: compiled in `graph`, captured and replayed in `replay`.

    In other modes, and outside any scope, it is simply called. What cannot be compiled or captured runs op by
    op, as a fallback whose reason names the line.
    """
    if not callable(function):
        raise TypeError(f"gs.capture takes a function, not {function!r}")
    return cast(F, _Captured(function))


def is_captured(function: object) -> bool:
    return isinstance(getattr(function, "__func__", function), _Captured)


@dataclass
class _Entry(Capture):
    """What is known of the function for one kind of arguments."""

    watch: Watch | None = None  # once two captures have agreed
    owners: list[Any] = field(default_factory=list)  # of the ids in the key

    def replayable(self) -> Recording | None:
        recording = self.recording
        return recording if recording and self.watch and self.watch.holds() and recording.is_current() else None


class _Captured:
    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._variants = Variants(function, self._name)
        self._buckets = IdleBuckets()
        self._large: dict[Hashable, int | None] = {}  # by place and layout, the address; None once that has changed
        self._reachable: set[int] | None = None  # the addresses of the storages that the function itself can reach
        self._writes = True  # until a capture shows otherwise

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
        with self._buckets.leased(key, lambda: [_empty_like(leaves[i]) for i in copied]) as bucket:
            entry: _Entry = bucket.captures.get(None) or self._new_entry(bucket, leaves)
            result = self._run(entry, scope, leaves, structure, dict(zip(copied, bucket.buffers, strict=True)))
            problem = entry.policy.problem
        if problem is not None:
            scope.fall_back(f"{self._name} cannot be captured, because {problem}; it runs op by op")
        return result

    def _run(self, entry: _Entry, scope: Scope, leaves: list[Any], structure: Any, buffers: dict[int, Tensor]) -> Any:
        """`buffers` stand for the leaves of those numbers, which are copied in, and back if they are written."""
        recording = entry.replayable()
        if entry.policy.action(has_current_capture=recording is not None) is Action.RUN:
            return self._call(leaves, structure)
        static = [buffers.get(i, leaf) for i, leaf in enumerate(leaves)]
        for i, buffer in buffers.items():
            _unbroadcast(buffer).copy_(_unbroadcast(leaves[i]))
        if scope.audit is not None:
            result = scope.audit.in_place_of(recording, partial(self._call, static, structure))
            recording = None
        elif recording is not None:
            recording.replay(scope)
            result = recording.result
        else:
            recording = self._capture(entry, scope, static, structure)
            result = recording.result
        for i, buffer in buffers.items():
            if _was_written(recording, buffer, leaves[i]):
                _unbroadcast(leaves[i]).copy_(_unbroadcast(buffer))
        return tree_map_only(Tensor, Tensor.clone, result)

    def _call(self, leaves: Sequence[Any], structure: Any) -> Any:
        args, kwargs = tree_unflatten(leaves, structure)
        return self._function(*args, **kwargs)

    def _to_copy(self, leaves: Sequence[Any]) -> list[int]:
        """Which arguments go through static buffers. The others are used in place, so their addresses count."""
        storages = {i: leaf.untyped_storage().data_ptr() for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        if self._reachable is None:
            self._note_reachable(self._watch(leaves))
        uses, reachable = Counter(storages.values()), self._reachable or set()
        copied = []
        for i, storage in storages.items():
            would_hide_a_write = self._writes and (uses[storage] > 1 or storage in reachable)  # from its other aliases
            if not would_hide_a_write and not self._stays_put(i, leaves[i]):
                copied.append(i)
        return copied

    def _stays_put(self, place: int, tensor: Tensor) -> bool:
        """Whether it is a parameter, or is large and has had the same address at every call."""
        if isinstance(tensor, nn.Parameter):
            return True
        if tensor.nbytes < _LARGE:
            return False
        key = place, layout(tensor)
        if self._large.setdefault(key, tensor.data_ptr()) != tensor.data_ptr():
            self._large[key] = None
        return self._large[key] is not None

    def _new_entry(self, bucket: Bucket, leaves: Sequence[Any]) -> _Entry:
        """It lasts as long as the objects among the arguments do, so a method's captures go with its model."""
        captures = bucket.captures
        entry = captures[None] = _Entry()
        for leaf in _objects(leaves):
            try:
                entry.owners.append(weakref.ref(leaf, lambda _: captures.clear()))
            except TypeError:
                entry.owners.append(leaf)
        return entry

    def _capture(self, entry: _Entry, scope: Scope, leaves: list[Any], structure: Any) -> Recording:
        """A first call may still be setting things up, so a capture is replayed only if it agrees with the last."""
        if entry.watch is not None:  # the last one has gone stale
            entry.recording, entry.watch = None, None
        watch = self._watch(leaves)
        self._note_reachable(watch)
        devices = [tensor.device for tensor in (*leaves, *watch.tensors) if isinstance(tensor, Tensor)]
        device = devices[0] if devices and devices[0].type in BACK_ENDS else torch.device("cpu")
        recording = record(partial(self._call, leaves, structure), scope, device)
        footprint, previous = recording.footprint, entry.recording and entry.recording.footprint
        assert footprint is not None
        if others := _objects(tree_leaves(recording.result)):
            recording.refuse(f"it returns a {type(others[0]).__name__}, not tensors in tuples, lists and dicts")
        keeps_its_tensors = list(map(id, watch.tensors)) == list(map(id, self._watch(leaves).tensors))
        if recording.problem is not None:
            entry.policy.note(recording.problem)
        elif previous and previous.calls == footprint.calls and keeps_its_tensors and footprint.is_in_place():
            watch.drop_changed()
            entry.watch = watch
            entry.policy.note(problem=None)
        else:
            entry.policy.note(_UNSTEADY, may_pass=True)
        if entry.policy.problem is not None:
            recording.refuse(entry.policy.problem)
            entry.recording = None
            return recording
        entry.recording, self._writes = recording, bool(footprint.written)
        if previous is None:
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


def _empty_like(tensor: Tensor) -> Tensor:
    """With the same strides, since they can choose the kernel's path and so its bits."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _unbroadcast(tensor: Tensor) -> Tensor:
    """Without the repeats of a broadcast, which cannot be written."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _was_written(recording: Recording | None, buffer: Tensor, original: Tensor) -> bool:
    if recording is None or recording.problem is not None or recording.footprint is None:
        return not torch.equal(buffer, original)  # nothing says what it wrote
    return buffer.untyped_storage() in recording.footprint.written

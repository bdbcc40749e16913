"""The traced steps of each model: when one is made, used again, or given up."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from graphswitch.graphs import idle
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.graphs.traces.player import Player
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.models.inspection.reading import check_untouched, walk
from graphswitch.models.inspection.snapshot import Snapshot
from graphswitch.models.internals import Cache
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import FallbackError, Scope
from graphswitch.ops.runtime.torch_internals import is_autocasting
from graphswitch.switch.swapped.dispatch import with_swap

from .recorded import Call, TracedStep
from .static_buffers import StaticBuffers
from .step import Step

_LIBRARIES = ("transformers.", "torch.", "peft.", "kernels.")
_MAX_SIGNATURES, _MAX_TRACES, _MAX_SLOTS, _MAX_VERSIONS = 12, 64, 8, 3
_MAX_WASTED, _WORTHWHILE = 6, 16  # versions in a row of a model, each of which ran fewer than so many steps
_PATIENCE = 128  # steps for which such a model must then stay the same


class _Refusal(NamedTuple):
    problem: str
    tries_left: int

    @property
    def is_final(self) -> bool:
        return not self.tries_left


class _Version:
    """All that is kept of a model as it was at one time. Its tables go by signature and bucket."""

    def __init__(self, model: Any) -> None:
        self.snapshot, self.problem = Snapshot(model, (), False), _problem_with(model)
        self.signatures: dict[Hashable, int] = {}
        self.traces: dict[Hashable, TracedStep] = {}  # the least recently used first
        self.refusals: dict[Hashable, _Refusal] = {}
        self.slots: list[tuple[TracedStep, str, StaticBuffers]] = []  # those not in use, with their modes
        self.steps = 0

    def keep(self, key: Hashable, traced: TracedStep) -> None:
        if len(self.traces) >= _MAX_TRACES:
            self.traces.pop(key, None)
        self.traces[key] = traced
        for old in list(self.traces)[:-_MAX_TRACES]:
            self.traces.pop(old, None)


class _Steps:
    """The traced steps of one model. A slot counts towards the idle limit unless a caller's cache is in it."""

    def __init__(self, model: Any) -> None:
        self.weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self._versions: list[_Version] = []
        self._wasted, self.allowance = 0, idle.limit()
        self._lock = threading.RLock()
        idle.register(self)

    def idle_bytes(self) -> int:
        return sum(slot.nbytes for _, (*_, slot) in self._vacant())

    def shrink(self, allowance: int) -> None:
        self.allowance, excess = allowance, self.idle_bytes() - allowance
        for version, entry in self._vacant():
            if excess > 0:
                excess -= entry[2].nbytes
                with suppress(ValueError):
                    version.slots.remove(entry)

    def free(self) -> None:
        self._versions, self._wasted = [], 0

    def run(self, model: Any, call: Call, arguments: dict[str, Any], cache: Cache, rows: int, scope: Scope) -> Any:
        version = self._version(model)
        step = Step(model, arguments, cache, rows)
        key = self._signature(version, (step.signature, scope.quantize)), step.bucket
        if (refusal := version.refusals.get(key)) is not None and refusal.is_final:
            raise NotStatic(refusal.problem)
        traced = version.traces.get(key)
        traced = traced if traced is not None and traced.is_current() else None
        slot = None if traced is None else self._lease(version, traced, step, scope.mode)
        if traced is None or slot is None or step.neighbourhood not in traced.checked:
            try:
                traced, slot = self._prepare(model, call, step, traced, slot, scope)
            except FallbackError:
                raise
            except (NotStatic, Exception) as error:
                version.refusals[key] = refusal = _refusal(error, refusal)
                raise NotStatic(refusal.problem) from None
        version.keep(key, traced)

        def replay() -> Any:
            slot.load_arguments(step, traced.read)
            slot.load_replaced(step) if slot.holds(step) else slot.load_state(step)
            outputs = traced.play(slot, scope)
            result = traced.result(step, outputs)
            slot.advance(step, traced.replaced(outputs))
            return result

        result = with_swap(None, replay)
        version.slots.append((traced, scope.mode, slot))
        version.steps += 1
        if slot.player.problem is not None:
            scope.fall_back(f"a step cannot be compiled, because {slot.player.problem}; it runs as in replay")
        return result

    def _prepare(
        self, model: Any, call: Call, step: Step, traced: TracedStep | None, slot: StaticBuffers | None, scope: Scope
    ) -> tuple[TracedStep, StaticBuffers]:
        """Trace, record and check, as far as that is still to be done. None of it counts in the report."""
        is_new = slot is None or not _is_vacated(slot, step)
        with outside_inference_mode(), torch.no_grad(), scope.inner(scope.mode, scope.interceptor) as inner:
            inner.tallies, inner.audit = (), None
            if slot is None or is_new:
                slot = StaticBuffers(step, _shrinking(self))
                slot.load_arguments(step, [True] * len(step.tensors))
                slot.load_state(step)
                traced = traced or TracedStep(model, call, step, slot, inner)
                slot.load_state(step)
                label = f"a step of {type(model).__name__}"
                slot.player = with_swap(None, partial(Player, traced.trace, slot.buffers, inner, label))
            assert traced is not None
            if is_new or step.neighbourhood not in traced.checked:
                traced.check(model, call, step, slot, inner)
        scope.count("captures", is_new)
        return traced, slot

    def _lease(self, version: _Version, traced: TracedStep, step: Step, mode: str) -> StaticBuffers | None:
        """Take the slot that the cache is in, or else a vacant one, or else one that no other live thread is using."""
        with self._lock:
            entries = [entry for entry in list(version.slots) if entry[:2] == (traced, mode)]
            here, is_full = threading.current_thread(), len(entries) >= _MAX_SLOTS
            for entry in sorted(entries, key=lambda e: (e[2].owner is not step.cache, e[2].owner is not None)):
                slot = entry[2]
                is_taken = slot.owner not in (None, step.cache) and slot.thread is not here and slot.thread.is_alive()
                if is_full or not is_taken:
                    with suppress(ValueError):
                        version.slots.remove(entry)
                        if slot.player.is_current() and (slot.holds(step) or _is_vacated(slot, step)):
                            return slot
        return None

    def _version(self, model: Any) -> _Version:
        version = next((each for each in self._versions if each.snapshot.matches(model)), None)
        version = version or next((each for each in self._versions if each.snapshot.is_back(model)), None)
        if version is None:
            if self._versions and self._versions[0].problem is None:
                self._wasted = self._wasted + 1 if self._versions[0].steps < _WORTHWHILE else 0
            version = _Version(model)
            version.steps = -_PATIENCE if self._wasted > _MAX_WASTED else 0
        self._versions = [version, *(each for each in self._versions if each is not version)][:_MAX_VERSIONS]
        if version.problem is not None:
            raise NotStatic(version.problem)
        if version.steps < 0:
            version.steps += 1
            raise NotStatic("the model keeps changing between its steps")
        return version

    def _signature(self, version: _Version, signature: Hashable) -> int:
        if (number := version.signatures.get(signature)) is None:
            if len(version.signatures) >= _MAX_SIGNATURES:
                raise NotStatic(f"its arguments have had more than {_MAX_SIGNATURES} forms")
            number = version.signatures.setdefault(signature, next(_numbers))
        return number

    def _vacant(self) -> list[tuple[_Version, tuple[TracedStep, str, StaticBuffers]]]:
        return [(v, entry) for v in self._versions[::-1] for entry in list(v.slots) if entry[2].owner is None]


_numbers = itertools.count()
_steps: WeakKeyDictionary[Any, _Steps] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_steps.clear)


def run_traced(model: Any, call: Call, arguments: dict[str, Any], cache: Cache, rows: int, scope: Scope) -> Any:
    """Raises NotStatic before anything has been changed."""
    if is_autocasting():
        raise NotStatic("autocast is enabled")
    steps = _steps.get(model) or _steps.setdefault(model, _Steps(model))
    return steps.run(model, call, arguments, cache, rows, scope)


def _is_vacated(slot: StaticBuffers, step: Step) -> bool:
    """The step's own cache may be the one that has to move out, and it must not keep the old views alive."""
    step.state.tensors = []
    try:
        return slot.vacate()
    finally:
        step.state.tensors = [holder[name] for holder, name, _ in step.state.places]


def _refusal(error: BaseException, earlier: _Refusal | None) -> _Refusal:
    """An error may be the fault of one call's tokens, so a few more calls get a try."""
    if isinstance(error, NotStatic):
        return _Refusal(str(error), 0)
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return _Refusal(f"it does not run on a cache of fixed size ({cause})", earlier.tries_left - 1 if earlier else 2)


def _shrinking(steps: _Steps) -> Callable[[], None]:
    def shrink() -> None:
        if (alive := ref()) is not None:
            alive.shrink(alive.allowance)

    ref = weakref.ref(steps)
    return shrink


def _problem_with(model: Any) -> str | None:
    """Why it cannot be traced. A user's code may do what no trace shows, such as counting its calls."""
    try:
        check_untouched(model)
    except Unsupported as unsupported:
        return str(unsupported)
    other = next((module for module in walk(model) if not type(module).__module__.startswith(_LIBRARIES)), None)
    return None if other is None else f"{type(other).__name__} is not transformers' own code"

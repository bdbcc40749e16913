"""The traced steps of each model: when one is made, used again, or given up."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from graphswitch.graphs import idle
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.graphs.policy import STEPS_TO_REPAY_A_TRACE, Action, Backoff, CapturePolicy
from graphswitch.graphs.traces.player import Player
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.graphs.watch import Watch
from graphswitch.models.inspection.reading import check_untouched, walk
from graphswitch.models.inspection.snapshot import Snapshot
from graphswitch.models.internals import Cache
from graphswitch.models.side_table import kept_for
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import FallbackError, Scope
from graphswitch.ops.runtime.torch_internals import is_autocasting
from graphswitch.switch.swapped.dispatch import with_swap

from .exactness import check_exact
from .recorded import Call, TracedStep
from .static_buffers import StaticBuffers
from .step import Step

_LIBRARIES = ("transformers.", "torch.", "peft.", "kernels.")
_MAX_SIGNATURES, _MAX_TRACES, _MAX_BUFFERS, _MAX_VERSIONS = 12, 64, 8, 3
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_NOT_YET = "it has not yet run enough steps to repay a capture"
_signature_numbers = itertools.count()


class _Parked(NamedTuple):
    """Buffers that no step is running on. A caller's cache may still live in them."""

    traced: TracedStep
    mode: str
    buffers: StaticBuffers


class _Version:
    """All that is kept of a model as it was at one time. Its tables go by signature and bucket."""

    def __init__(self, model: Any, steps_to_wait: int) -> None:
        self.snapshot = Snapshot(model, (), counts_writes=False)
        self.problem = _problem_with(model)
        self.watch = None if self.problem else _watch_over(_users_modules(model))
        self.traces: dict[Hashable, TracedStep] = {}  # the least recently used first
        self.policies: dict[Hashable, CapturePolicy] = {}
        self.parked: list[_Parked] = []
        self.steps = 0
        self.steps_to_wait = steps_to_wait
        if self.watch is not None:  # a user's code first runs for real, so any state that it keeps shows as a change
            self.steps_to_wait = max(steps_to_wait, 1)
        self._signatures: dict[Hashable, int] = {}

    def number_of(self, signature: Hashable) -> int:
        """A signature is slow to hash, so the tables are keyed by a number for it."""
        if (number := self._signatures.get(signature)) is None:
            if len(self._signatures) >= _MAX_SIGNATURES:
                raise NotStatic(f"its arguments have had more than {_MAX_SIGNATURES} forms")
            number = self._signatures.setdefault(signature, next(_signature_numbers))
        return number

    def keep(self, key: Hashable, traced: TracedStep) -> None:
        if len(self.traces) >= _MAX_TRACES:
            self.traces.pop(key, None)
        self.traces[key] = traced
        for old in list(self.traces)[:-_MAX_TRACES]:
            self.traces.pop(old, None)


class _Steps:
    """The traced steps of one model. Their buffers count towards the idle limit unless a caller's cache is in them."""

    def __init__(self, model: Any) -> None:
        self.weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self.allowance = idle.limit()
        self._versions: list[_Version] = []  # the most recently used first
        self._backoff = Backoff()
        self._steps_to_repay = STEPS_TO_REPAY_A_TRACE
        self._lock = threading.RLock()
        idle.register(self)

    def idle_bytes(self) -> int:
        return sum(parked.buffers.nbytes for _, parked in self._vacant())

    def shrink(self, allowance: int) -> None:
        self.allowance, excess = allowance, self.idle_bytes() - allowance
        for version, parked in self._vacant():
            if excess > 0:
                excess -= parked.buffers.nbytes
                with suppress(ValueError):  # another thread may have taken them
                    version.parked.remove(parked)

    def free(self) -> None:
        self._versions, self._backoff = [], Backoff()

    def run(self, model: Any, call: Call, arguments: dict[str, Any], cache: Cache, rows: int, scope: Scope) -> Any:
        if scope.traits.adapts and self._steps_to_repay > 0:
            self._steps_to_repay -= 1
            raise NotStatic(_NOT_YET)
        version = self._version(model)
        if scope.traits.adapts and version.watch is not None:
            raise NotStatic("a replay would skip your modules' Python, which only 'replay' may do")
        step = Step(model, arguments, cache, rows, is_exact=scope.traits.adapts)
        traced, buffers = self._ready(version, model, call, step, scope)

        def replay() -> Any:
            buffers.load_arguments(step, traced.read)
            if buffers.holds(step):
                buffers.load_replaced(step)
            else:
                buffers.load_state(step)
            outputs = traced.play(buffers, scope)
            result = traced.result(step, outputs)
            buffers.advance(step, traced.replaced(outputs))
            return result

        result = with_swap(None, replay)
        version.parked.append(_Parked(traced, scope.mode, buffers))
        version.steps += 1
        if buffers.player.problem is not None:
            scope.fall_back(f"a step cannot be compiled, because {buffers.player.problem}; it runs as in replay")
        return result

    def _ready(
        self, version: _Version, model: Any, call: Call, step: Step, scope: Scope
    ) -> tuple[TracedStep, StaticBuffers]:
        """The step's trace, and buffers that are the caller's until it parks them. Raises NotStatic."""
        key = version.number_of((step.signature, scope.quantize)), step.bucket
        if (policy := version.policies.get(key)) is None:
            is_further = step.is_exact and bool(version.policies)  # the model's own wait has repaid only its first
            policy = version.policies[key] = CapturePolicy(STEPS_TO_REPAY_A_TRACE if is_further else 0)
        traced, buffers = version.traces.get(key), None
        if traced is not None and not traced.is_current():
            traced = None
        if traced is not None and policy.problem is None:
            buffers = self._lease(version, traced, step, scope.mode)
        is_checked = traced is not None and step.neighbourhood in traced.checked
        action = policy.action(has_current_capture=is_checked and buffers is not None)
        if action is Action.RUN:
            raise NotStatic(policy.problem or _NOT_YET)
        if action is Action.CAPTURE:
            try:
                traced, buffers = self._capture(model, call, step, traced, buffers, scope)
            except FallbackError:
                raise
            except NotStatic as refusal:
                policy.note(str(refusal))
                raise NotStatic(str(refusal)) from None
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                problem = f"it does not run on a cache of fixed size ({type(error).__name__}: {cause})"
                policy.note(problem, may_pass=True)
                raise NotStatic(problem) from None
            policy.note(problem=None)
        assert traced is not None and buffers is not None
        version.keep(key, traced)
        return traced, buffers

    def _capture(
        self, model: Any, call: Call, step: Step, traced: TracedStep | None, buffers: StaticBuffers | None, scope: Scope
    ) -> tuple[TracedStep, StaticBuffers]:
        """Trace, capture and check, as far as that is still to be done. None of its ops count in the report."""
        is_new = buffers is None or not _is_vacated(buffers, step)
        with outside_inference_mode(), torch.no_grad(), scope.inner(scope.mode, scope.interceptor) as inner:
            inner.tallies, inner.audit = (), None
            if buffers is None or is_new:
                buffers = StaticBuffers(step, _shrinking(self))
                buffers.load_arguments(step, [True] * len(step.tensors))
                buffers.load_state(step)
                traced = traced or TracedStep(model, call, step, buffers, inner)
                buffers.load_state(step)  # tracing has run the step on them
                label = f"a step of {type(model).__name__}"
                check = partial(check_exact, step.bucket) if step.is_exact else None
                buffers.player = with_swap(None, partial(Player, traced.trace, buffers.tensors, inner, label, check))
            assert traced is not None
            if is_new or step.neighbourhood not in traced.checked:
                traced.check(model, call, step, buffers, inner)
        if is_new:
            scope.count("captures")
        return traced, buffers

    def _lease(self, version: _Version, traced: TracedStep, step: Step, mode: str) -> StaticBuffers | None:
        """Take the buffers that the cache is in, or else vacant ones, or else ones that no other live thread uses."""

        def preference(parked: _Parked) -> tuple[bool, bool]:
            return parked.buffers.owner is not step.cache, parked.buffers.owner is not None

        with self._lock:
            candidates = [parked for parked in list(version.parked) if parked.traced is traced and parked.mode == mode]
            for parked in sorted(candidates, key=preference):
                buffers = parked.buffers
                is_another_threads = buffers.thread is not threading.current_thread() and buffers.thread.is_alive()
                is_taken = is_another_threads and buffers.owner not in (None, step.cache)
                if is_taken and len(candidates) < _MAX_BUFFERS:
                    continue
                with suppress(ValueError):  # the idle limit may have taken them
                    version.parked.remove(parked)
                    if buffers.player.is_current() and (buffers.holds(step) or _is_vacated(buffers, step)):
                        return buffers
        return None

    def _version(self, model: Any) -> _Version:
        version = next((each for each in self._versions if each.snapshot.matches(model)), None)
        version = version or next((each for each in self._versions if each.snapshot.is_back(model)), None)
        if version is None:
            last = self._versions[0] if self._versions else None
            version = _Version(model, self._backoff.steps_to_wait(last.steps if last and not last.problem else None))
        self._versions = [version, *(each for each in self._versions if each is not version)][:_MAX_VERSIONS]
        if version.problem is not None:
            raise NotStatic(version.problem)
        if version.watch is not None and not version.watch.holds():
            version.watch, version.steps_to_wait = _watch_over(_users_modules(model)), 1
            version.traces, version.policies, version.parked = {}, {}, []
        if version.steps_to_wait > 0:
            version.steps_to_wait -= 1
            raise NotStatic("the model keeps changing between its steps")
        return version

    def _vacant(self) -> list[tuple[_Version, _Parked]]:
        """The least recently used first."""
        every = ((version, parked) for version in self._versions[::-1] for parked in list(version.parked))
        return [(version, parked) for version, parked in every if parked.buffers.owner is None]


def run_traced(model: Any, call: Call, arguments: dict[str, Any], cache: Cache, rows: int, scope: Scope) -> Any:
    """Raises NotStatic before anything has been changed."""
    if is_autocasting():
        raise NotStatic("autocast is enabled")
    return kept_for(model, "traced steps", partial(_Steps, model)).run(model, call, arguments, cache, rows, scope)


def _is_vacated(buffers: StaticBuffers, step: Step) -> bool:
    """The step's own cache may be the one that has to move out, and it must not keep the old views alive."""
    step.state.tensors = []
    try:
        return buffers.vacate()
    finally:
        step.state.tensors = [holder[name] for holder, name, _ in step.state.places]


def _shrinking(steps: _Steps) -> Callable[[], None]:
    def shrink() -> None:
        if (alive := ref()) is not None:
            alive.shrink(alive.allowance)

    ref = weakref.ref(steps)
    return shrink


def _problem_with(model: Any) -> str | None:
    """Why it cannot be traced. A user's code may do what no trace shows, so only one written for our ops is taken."""
    try:
        check_untouched(model)
    except Unsupported as unsupported:
        return str(unsupported)
    for module in _users_modules(model):
        if module is model or not ((watch := _watch_over([module])) and watch.reaches_an_op):
            return f"{type(module).__name__} is not transformers' own code, and calls no op"
    return None


def _users_modules(model: Any) -> list[Any]:
    return [module for module in walk(model) if not type(module).__module__.startswith(_LIBRARIES)]


def _watch_over(modules: list[Any]) -> Watch | None:
    """What their code can reach, apart from the modules and weights themselves, which a snapshot covers."""
    own = [value for module in modules for name, value in vars(module).items() if name not in _OF_ANY_MODULE]
    return Watch([*map(type, modules), *own]) if modules else None

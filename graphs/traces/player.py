"""A trace on fixed buffers, run as the mode and the device allow."""

from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor

from graphswitch.eager.cpu import capped_threads, with_team
from graphswitch.graphs.compiler import CannotCompile, Compiled
from graphswitch.graphs.cpu import CpuRecording
from graphswitch.graphs.memory import Slabs
from graphswitch.graphs.recording import Recording
from graphswitch.graphs.runner import BACK_ENDS, record
from graphswitch.ops.runtime.report import TORCH
from graphswitch.ops.runtime.scope import Scope

from .native import Check, run_natively
from .trace import Trace
from .tracer import NotStatic

_compiled: WeakKeyDictionary[Trace, Compiled] = WeakKeyDictionary()


class Player:
    """Making one runs the trace once, which may change the inputs. Raises NotStatic.

    Attributes:
        problem: why it runs as in `replay` though the mode is `graph`, if so.
    """

    def __init__(
        self, trace: Trace, inputs: Sequence[Tensor], scope: Scope, label: str, check: Check | None = None
    ) -> None:
        self._device = inputs[0].device
        self._slabs = Slabs()
        self._is_native = BACK_ENDS[self._device.type] is CpuRecording
        plain = partial(run_natively, trace, inputs, check) if self._is_native else partial(trace.function, *inputs)
        self._function: Callable[[], Sequence[Tensor]] = plain
        self._plain = plain
        self.problem: str | None = None
        if scope.traits.compiles:
            if trace not in _compiled:
                _compiled[trace] = Compiled(trace.function, label, open_dims=lambda *_: (), is_small=True)
            self._function = partial(_compiled[trace], *inputs)
            try:
                self._recording = self._record(scope, "graph")
                return
            except CannotCompile as problem:
                self.problem = str(problem)
                self._function = plain
        self._recording = self._record(scope, "replay")
        if self._recording.problem is not None:
            raise NotStatic(self._recording.problem)

    @property
    def nbytes(self) -> int:
        return self._recording.nbytes + self._slabs.nbytes

    def is_current(self) -> bool:
        return self._recording.is_current()

    def play(self, scope: Scope) -> Sequence[Tensor]:
        """The outputs last until the next call."""
        recording = self._recording
        if scope.audit is not None:
            with scope.inner("replay"):
                return self._plain()
        if recording.problem is not None:  # compiled code that cannot be recorded runs from its wrapper
            with capped_threads():
                return self._function()
        replay = partial(recording.replay, scope)
        if self._is_native and any(kernel == TORCH for _, kernel in recording.calls):
            with_team(replay)  # the threads stand by while torch's calls run between the launch lists
        else:
            replay()
        outputs: Sequence[Tensor] = recording.result
        return outputs

    def _record(self, scope: Scope, mode: str) -> Recording:
        with scope.inner(mode) as inner, capped_threads():
            inner.audit = None
            return record(self._function, inner, self._device, self._slabs)

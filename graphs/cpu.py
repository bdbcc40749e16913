"""The CPU back end: a piece is a native launch list, run in one call, without the GIL, in one parallel region."""

from collections.abc import Callable
from typing import Any

from graphswitch.ops.registry import Op, Program
from graphswitch.ops.scope import Scope

from .recording import Recording, Values, first_kernel


class CpuRecording(Recording):
    _program: Program | None = None

    def _record(self, function: Callable[[], Any], scope: Scope) -> None:
        self.result = self._listen(function, scope, guard=True)

    def _add(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        kernel = first_kernel(op, self.device)
        if kernel is not None and kernel.program is not None:
            if not isinstance(self._program, kernel.program):
                self._program = kernel.program()
                self._pieces.append(self._program.replay)
            if (result := self._program.add(op.name, values)) is not NotImplemented:
                self._calls[op.name, kernel.name] += 1
                for tally in scope.tallies:
                    tally[op.name, kernel.name] += 1
                return result
        self._program = None
        return self._add_break(op, scope, values)

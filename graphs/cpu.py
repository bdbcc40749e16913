"""The CPU back end: a piece is a native launch list, run in one call, without the GIL, in one parallel region."""

from collections.abc import Callable
from typing import Any

from graphswitch.ops.registry import Op, Program, Values
from graphswitch.ops.scope import Scope

from .recording import Recording, first_kernel


class CpuRecording(Recording):
    _program: Program | None = None

    def add_piece(self, piece: Callable[[], None]) -> None:
        self._program = None
        self._pieces.append(piece)

    def _record(self, function: Callable[[], Any], scope: Scope) -> None:
        # Dynamo runs nothing compiled under the guard, so in `graph` each compiled part puts it up for itself.
        self.result = self._listen(function, scope, guard=scope.mode != "graph")

    def _add(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        kernel = first_kernel(op, self.device)
        if kernel is not None and kernel.program is not None:
            if not isinstance(self._program, kernel.program):
                self._program = kernel.program()
                self._pieces.append(self._program.replay)
            if (result := self._program.add(op.name, values, lambda size: 0)) is not NotImplemented:
                self.calls[op.name, kernel.name] += 1
                for tally in scope.tallies:
                    tally[op.name, kernel.name] += 1
                return result
        self._program = None
        return self._add_break(op, scope, values)

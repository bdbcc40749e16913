"""Finds what each op that Inductor generated gave, inside a compiled part of the decoder.

The part is run again uncompiled, with its heavy ops answered as they were. So whatever the compiled code passed
to one of those, or returned, is one generated op away from the very same inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from graphswitch.ops.runtime.registry import Op, Values
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.trees import tensors_in

Judge = Callable[[Tensor], None]


class Retrace:
    """The `Interceptor` of the uncompiled run. `expect` is told of each call, and gives the judge of its result."""

    reaches_inner_scopes = False

    def __init__(self, heavy: Sequence[tuple[Values, Any]], expect: Callable[[Op[..., Any], Values], Judge]) -> None:
        self._heavy = iter(heavy)
        self._expect = expect
        self._unjudged: dict[int, tuple[Tensor, Judge]] = {}  # by the identity of the uncompiled result

    def __call__(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        judge = self._expect(op, values)
        if op.opaque is not None:
            given, output = next(self._heavy)
            self.match(values, given)
        else:
            output = op.definition(*values)
            self._unjudged[id(output)] = output, judge
        return output

    def match(self, uncompiled: Any, compiled: Any) -> None:
        """Judge each compiled tensor whose uncompiled counterpart is the result of a generated op."""
        for plain, generated in zip(tensors_in(uncompiled), tensors_in(compiled), strict=True):
            if id(plain) in self._unjudged:
                _, judge = self._unjudged.pop(id(plain))
                judge(generated)

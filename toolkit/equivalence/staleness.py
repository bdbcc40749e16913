"""Compares the calls that a recording holds with those that its function makes now."""

import weakref
from typing import Any, NamedTuple

from torch import UntypedStorage

from graphswitch.graphs.recording import Recording, logged
from graphswitch.ops.runtime.registry import Op, Values
from graphswitch.ops.runtime.trees import tensors_in


class _Call(NamedTuple):
    op: Op[..., Any]
    layer: int | None
    described: list[Any]  # each argument, as in a recording's log
    storages: list[list[weakref.ref[UntypedStorage]]]  # of each argument
    numbers: list[Any]  # the arguments that hold no tensor


class CallLog:
    """A function's op calls. It keeps no tensor alive, so one that has died by the end must have been a temporary."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def add(self, op: Op[..., Any], layer: int | None, values: Values) -> None:
        storages = [[weakref.ref(tensor.untyped_storage()) for tensor in tensors_in(value)] for value in values]
        numbers = [None if held else value for value, held in zip(values, storages, strict=True)]
        self._calls.append(_Call(op, layer, logged(values), storages, numbers))

    def made(self, result: Any) -> None:
        self._made.update(tensor.untyped_storage() for tensor in tensors_in(result))

    def first_stale(self, recording: Recording) -> tuple[Op[..., Any], int | None, str] | None:
        """The op, its layer and what is stale: another number, or another place for memory that lasts."""
        for index, call in enumerate(self._calls):
            op, recorded = recording.log[index] if index < len(recording.log) else (None, [])
            if op is not call.op:
                return call.op, call.layer, "the recording does not make this call"
            for place, name in enumerate(call.op.signature.parameters):
                held = [ref() for ref in call.storages[place]]
                is_temporary = any(storage is None or storage in self._made for storage in held)
                if recorded[place] != call.described[place] and not is_temporary:
                    what = f"tensor as {name}" if held else f"{name} than {call.numbers[place]!r}"
                    return call.op, call.layer, f"the recording holds another {what}"
        return None

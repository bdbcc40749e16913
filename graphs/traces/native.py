"""Runs a trace on our CPU ops, so that a recording of that is a native launch list.

Views are never made, since each value's layout is known, and constants are taken from the trace.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphswitch.graphs.generated import cpu_recording
from graphswitch.graphs.guard import unguarded
from graphswitch.ops.runtime.registry import TORCH, Op
from graphswitch.ops.runtime.scope import active_scope
from graphswitch.ops.runtime.trees import mapped, tensors_in

from .layouts import NoKernel, apply
from .lowering import RULES
from .trace import Memory, Node, Trace, Value, values_in


def run_natively(trace: Trace, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs must have the layouts that they had when it was traced."""
    with unguarded():
        return _Run(trace, inputs).outputs()


class _Run:
    def __init__(self, trace: Trace, inputs: Sequence[Tensor]) -> None:
        self._trace, self._recording = trace, cpu_recording()
        given = [*zip(trace.inputs, inputs, strict=True), *((value, value.kept) for value in trace.outside)]
        self._storages = {value.memory: t.untyped_storage() for value, t in given if t is not None}
        self._spare: defaultdict[int, list[UntypedStorage]] = defaultdict(list)  # by size
        self._own: set[Memory] = set()
        if self._recording is not None:
            self._recording.keep_arguments({s for memory, s in self._storages.items() if memory.constant is None})

    def outputs(self) -> list[Tensor]:
        trace, dying = self._trace, defaultdict(list)
        nodes = [node for node in trace.nodes if not (node.is_view or _is_constant(node))]
        last = {value.memory: index for index, node in enumerate(nodes) for value in values_in(node[1:4])}
        last |= {value.memory: len(nodes) for value in (*trace.inputs, *trace.outside, *trace.outputs)}
        for memory, index in last.items():
            dying[index].append(memory)
        for index, node in enumerate(nodes):
            args, kwargs = mapped(node[1:3], Value, self._tensor)
            (self._call_op if isinstance(node.target, Op) else self._call_aten)(node, args, kwargs)
            del args, kwargs  # so that a launch list can use its dead outputs again
            for memory in dying[index]:
                if (storage := self._storages.pop(memory, None)) is not None and memory in self._own:
                    self._spare[memory.nbytes].append(storage)
        return [self._tensor(value) for value in trace.outputs]

    def _call_op(self, node: Node, args: Sequence[Any], _: object) -> None:
        for value, tensor in zip(values_in(node.result), tensors_in(node.target(*args)), strict=True):
            if (tensor.stride(), tensor.storage_offset()) == (value.strides, value.offset):
                self._storages[value.memory] = tensor.untyped_storage()
            else:
                apply(self._tensor(value), "copy", tensor)

    def _call_aten(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        name, is_several = node.target.overloadpacket.__name__, isinstance(node.result, tuple)
        read = self._trace.used
        out = mapped(node.result, Value, lambda v: self._tensor(v) if v.memory in read or not is_several else None)
        if (rule := RULES.get(name.removesuffix("_"))) is not None and "out" not in kwargs:
            with suppress(NoKernel):
                rule(out, *args, **kwargs)
                return
        call = partial(_call_torch, partial(node.target, *args, **kwargs), out if is_several else (out,), is_several)
        call()
        if (scope := active_scope()) is not None:
            scope.add_calls({(name, TORCH): 1})
        if self._recording is not None:
            self._recording.add_python(call)
            self._recording.calls[name, TORCH] += 1

    def _tensor(self, value: Value) -> Tensor:
        """Memory is found for it when it is first met."""
        memory = value.memory
        if memory.constant is not None:
            storage = memory.constant.untyped_storage()
        elif (found := self._storages.get(memory)) is not None:
            storage = found
        else:
            spare = self._spare[memory.nbytes]
            storage = self._storages[memory] = spare.pop() if spare else UntypedStorage(memory.nbytes, device="cpu")
            self._own.add(memory)
        return torch.empty(0, dtype=value.dtype, device="cpu").set_(storage, value.offset, value.shape, value.strides)


def _is_constant(node: Node) -> bool:
    return bool(node.written) and all(memory.constant is not None for memory in node.written)


def _call_torch(call: Any, outs: Sequence[Tensor | None], is_several: bool) -> None:
    result = call()
    for out, tensor in zip(outs, result if is_several else (result,), strict=True):
        if out is not None and out.data_ptr() != tensor.data_ptr():
            out.copy_(tensor)

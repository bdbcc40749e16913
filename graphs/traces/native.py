"""Runs a trace on our CPU ops, so that a recording of that is a native launch list.

Views are never made, since each value's layout is known, and constants are taken from the trace.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphswitch.graphs.generated import cpu_recording
from graphswitch.graphs.guard import unguarded
from graphswitch.graphs.lowering.layouts import apply
from graphswitch.graphs.lowering.rules import lower
from graphswitch.graphs.torch_calls import TorchCall
from graphswitch.ops.runtime.registry import Op
from graphswitch.ops.runtime.report import TORCH
from graphswitch.ops.runtime.scope import active_scope
from graphswitch.ops.runtime.trees import mapped, tensors_in

from .trace import Memory, Node, Trace, Value, values_in

Check = Callable[[Node], None]


def run_natively(trace: Trace, inputs: Sequence[Tensor], check: Check | None = None) -> list[Tensor]:
    """The inputs must have the layouts that they had when it was traced.

    With `check`, our ops stand in only where they give torch's bits, and it is told of each call that is left to torch.
    """
    with unguarded():
        return _Run(trace, inputs, check).outputs()


class _Run:
    def __init__(self, trace: Trace, inputs: Sequence[Tensor], check: Check | None) -> None:
        self._trace, self._check = trace, check
        self._recording = cpu_recording()
        given = [*zip(trace.inputs, inputs, strict=True), *((value, value.kept) for value in trace.outside)]
        self._storages = {value.memory: tensor.untyped_storage() for value, tensor in given if tensor is not None}
        self._spare: defaultdict[int, list[UntypedStorage]] = defaultdict(list)  # by size
        self._allocated: set[Memory] = set()  # by this run, which may so reuse them
        if self._recording is not None:
            borrowed = {storage for memory, storage in self._storages.items() if memory.constant is None}
            self._recording.keep_arguments(borrowed)

    def outputs(self) -> list[Tensor]:
        nodes = [node for node in self._trace.nodes if not (node.is_view or _is_constant(node))]
        last_used_by = self._last_uses(nodes)
        for index, node in enumerate(nodes):
            args, kwargs = mapped((node.args, node.kwargs), Value, self._tensor)
            if isinstance(node.target, Op):
                self._call_op(node, args)
            else:
                self._call_aten(node, args, kwargs)
            del args, kwargs  # so that a launch list can use its dead outputs again
            for memory in last_used_by[index]:
                if (storage := self._storages.pop(memory, None)) is not None and memory in self._allocated:
                    self._spare[memory.nbytes].append(storage)
        return [self._tensor(value) for value in self._trace.outputs]

    def _last_uses(self, nodes: Sequence[Node]) -> defaultdict[int, list[Memory]]:
        """For each node's index, the memory that is free after it."""
        last_use = {}
        for index, node in enumerate(nodes):
            for value in values_in((node.args, node.kwargs, node.result)):
                last_use[value.memory] = index
        for value in (*self._trace.inputs, *self._trace.outside, *self._trace.outputs):
            last_use[value.memory] = len(nodes)  # never free
        by_node = defaultdict(list)
        for memory, index in last_use.items():
            by_node[index].append(memory)
        return by_node

    def _call_op(self, node: Node, args: Sequence[Any]) -> None:
        for value, tensor in zip(values_in(node.result), tensors_in(node.target(*args)), strict=True):
            if (tensor.stride(), tensor.storage_offset()) == (value.strides, value.offset):
                self._storages[value.memory] = tensor.untyped_storage()
            else:
                apply(self._tensor(value), "copy", tensor)

    def _call_aten(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        is_several = isinstance(node.result, tuple)

        def output(value: Value) -> Tensor | None:
            """Of several results, one that nothing reads gets no memory."""
            return None if is_several and value.memory not in self._trace.used else self._tensor(value)

        out = mapped(node.result, Value, output)
        if lower(node.target, out, args, kwargs, exact=self._check is not None):
            return
        if self._check is not None:
            self._check(node)
        outs = list(map(output, values_in(node.result)))
        call = TorchCall(node.target, args, kwargs, outs)
        call()
        if self._recording is not None:
            self._recording.add_torch_call(call, node.target)
        elif (scope := active_scope()) is not None:
            scope.add_calls({(node.target.overloadpacket.__name__, TORCH): 1})

    def _tensor(self, value: Value) -> Tensor:
        """A value's memory is allocated when it is first used."""
        memory = value.memory
        if memory.constant is not None:
            storage = memory.constant.untyped_storage()
        elif (found := self._storages.get(memory)) is not None:
            storage = found
        else:
            spare = self._spare[memory.nbytes]
            storage = self._storages[memory] = spare.pop() if spare else UntypedStorage(memory.nbytes, device="cpu")
            self._allocated.add(memory)
        return torch.empty(0, dtype=value.dtype, device="cpu").set_(storage, value.offset, value.shape, value.strides)


def _is_constant(node: Node) -> bool:
    return bool(node.written) and all(memory.constant is not None for memory in node.written)

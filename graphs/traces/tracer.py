"""Runs a function once, for real, and writes down its calls. It stops at the first thing that a replay would miss."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from graphswitch.graphs.guard import noticing_host_reads, unguarded
from graphswitch.graphs.interrupts import holding_ctrl_c
from graphswitch.graphs.torch_calls import is_sized_by_values, written_by
from graphswitch.ops.runtime.registry import Op, Values
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.torch_internals import (
    DisableTorchFunction,
    TorchDispatchMode,
    incompatibility,
    tree_leaves,
)
from graphswitch.ops.runtime.trees import mapped, tensors_in

from .trace import Memory, Node, Trace, Value, values_in

aten = torch.ops.aten
_LIBRARIES = ("torch.", "graphswitch.")


class NotStatic(BaseException):
    """The function may do something else at its next call. Not an Exception, so that the function cannot catch it."""


def trace(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], scope: Scope) -> Trace:
    """The function may write to `inputs`, which share no memory, and may read any other tensor. Raises NotStatic."""
    if (reason := incompatibility("capture")) is not None:
        raise NotStatic(reason)
    tracer = _Tracer(inputs)
    with holding_ctrl_c(), scope.inner(scope.mode, tracer) as inner:
        inner.audit = None
        with noticing_host_reads(tracer), tracer:
            outputs = function()
    return tracer.finished(outputs)


class _Tracer(TorchDispatchMode):
    reaches_inner_scopes = False

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace = Trace()
        self._device = inputs[0].device
        self._values: dict[int, tuple[Value, Tensor]] = {}  # by id; each tensor is kept, so that its id is not reused
        self._bases: dict[torch.UntypedStorage, Value] = {}  # the first value seen on each storage
        self._read_only: set[Memory] = set()  # the memory from outside, such as the weights'
        self._mutated: set[Memory] = set()
        self._trace.inputs = [self._new_value(tensor) for tensor in inputs]

    def finished(self, outputs: Sequence[Tensor]) -> Trace:
        self._trace.outputs = [self._value(tensor) for tensor in outputs]
        self._fold_constants()
        self._trace.prune()
        return self._trace

    def _fold_constants(self) -> None:
        """An ATen call on constants gives a constant, unless its result is unwritten or is changed later."""
        tensors = dict(self._values.values())
        for node in self._trace.nodes:
            if node.is_view or isinstance(node.target, Op) or "empty" in node.target.__name__:
                continue
            if all(value.memory.constant is not None for value in values_in((node.args, node.kwargs))):
                for value in values_in(node.result):
                    value.memory.constant = None if value.memory in self._mutated else tensors.get(value)

    def refuse(self, problem: str) -> NoReturn:
        """Names the model's own line, in place of the user's."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            frame = frame.f_back
        where = "" if frame is None else f" in {frame.f_code.co_qualname}"
        raise NotStatic(problem.partition(" at ")[0] + where)

    def __call__(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        with unguarded(), scope.inner(scope.mode) as direct:
            args = mapped(values, Tensor, self._value)
            return self._add(op, args, {}, op.mutated(values), lambda: op.run_kernel(direct, values))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():
            kwargs = kwargs or {}
            if func is aten.lift_fresh.default:  # as `torch.tensor` makes, and the function may then write
                self._value(args[0]).memory.constant = args[0]
                func = aten.clone.default
            self._check(func, args)
            traced_args, traced_kwargs = mapped((args, kwargs), Tensor, self._value)
            if torch.Tag.inplace_view in func.tags:
                return self._add_in_place_view(func, args, kwargs, traced_args, traced_kwargs)
            written = written_by(func, args, kwargs)
            return self._add(func, traced_args, traced_kwargs, written, lambda: func(*args, **kwargs))

    def _check(self, func: Any, args: Sequence[Any]) -> None:
        if torch.Tag.nondeterministic_seeded in func.tags and not _is_attention(func):
            self.refuse("it draws random numbers")
        if torch.Tag.data_dependent_output in func.tags:
            self.refuse("it reads a tensor on the host")
        is_put = func.overloadpacket in (aten.index_put, aten.index_put_)  # on CUDA, it reads a mask's count
        if is_sized_by_values(aten.index.Tensor if is_put else func, args):
            self.refuse("it makes a tensor whose size depends on values")

    def _add(self, target: Any, args: Any, kwargs: Any, written: Sequence[Tensor], run: Callable[[], Any]) -> Any:
        changed = {self._value(tensor).memory for tensor in written}
        if changed & self._read_only:
            self.refuse("it writes to a tensor of the model")
        self._mutated |= changed
        shapes = [tensor.shape for tensor in written]
        result = run()
        if shapes != [tensor.shape for tensor in written]:
            self.refuse("it resizes a tensor")
        # The numbers that torch's attention returns are sizes. Any other may follow from a tensor's values.
        if any(isinstance(x, int | float | complex) for x in tree_leaves(result)) and not _is_attention(target):
            self.refuse("it reads a tensor on the host")
        fresh = [tensor for tensor in tensors_in(result) if tensor.untyped_storage() not in self._bases]
        made = mapped(result, Tensor, self._new_value)
        filled = (*changed, *(self._bases[tensor.untyped_storage()].memory for tensor in fresh))
        is_view = result is not None and not filled
        self._trace.nodes.append(Node(target, args, kwargs, made, written=filled, is_view=is_view))
        return result

    def _add_in_place_view(self, func: Any, args: Any, kwargs: Any, traced_args: Any, traced_kwargs: Any) -> Tensor:
        """A call such as `unsqueeze_` is written down as the plain view."""
        name = func.overloadpacket.__name__.removesuffix("_")
        is_callers = traced_args[0].kept is not None or traced_args[0] in self._trace.inputs
        if name in ("resize", "resize_as", "set") or is_callers:
            self.refuse("it resizes a tensor")
        tensor: Tensor = func(*args, **kwargs)
        view = self._new_value(tensor)
        self._trace.nodes.append(Node(getattr(aten, name), traced_args, traced_kwargs, view, written=(), is_view=True))
        return tensor

    def _value(self, tensor: Tensor) -> Value:
        if (known := self._values.get(id(tensor))) is not None:
            return known[0]
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            self.refuse(f"it computes with a {type(tensor).__name__} that is not a plain tensor")
        base = self._bases.get(tensor.untyped_storage())
        value = self._new_value(tensor)
        if base is None or base.memory in self._read_only:
            value.kept = tensor
            self._read_only.add(value.memory)
            self._trace.outside.append(value)
        else:  # a view that was made without the dispatcher
            layout = base, value.shape, value.strides, value.offset
            self._trace.nodes.append(Node(aten.as_strided.default, layout, {}, value, written=(), is_view=True))
        return value

    def _new_value(self, tensor: Tensor) -> Value:
        if tensor.device != self._device and not (tensor.is_cpu and tensor.ndim == 0):
            self.refuse(f"it computes with a tensor that is not on {self._device}")
        if tensor.is_conj() or tensor.is_neg():
            self.refuse("it takes a lazy conjugate")
        storage = tensor.untyped_storage()
        memory = self._bases[storage].memory if storage in self._bases else Memory(storage.nbytes())
        value = Value(memory, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        self._bases.setdefault(storage, value)
        self._values[id(tensor)] = value, tensor
        return value


def _is_attention(target: Any) -> bool:
    return not isinstance(target, Op) and "attention" in target.__name__

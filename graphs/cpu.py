"""The CPU back end: a piece is a native launch list, run in one call, without the GIL, in one parallel region."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from graphswitch.eager.cpu import checksums, with_team
from graphswitch.ops.runtime.profiling import is_watched, watched
from graphswitch.ops.runtime.registry import Op, Program, Values
from graphswitch.ops.runtime.report import TORCH
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.trees import tensors_in

from .guard import here, unguarded
from .identity import aliases
from .lowering.rules import lower
from .memory import span
from .recording import Recording, first_kernel
from .torch_calls import TorchCall, is_sized_by_values, written_by

aten = torch.ops.aten


class CpuRecording(Recording):
    _program: Program | None = None
    _borrowed_storages: set[UntypedStorage] | None = None
    _scope: Scope

    def keep_arguments(self, borrowed: set[UntypedStorage]) -> None:
        """From now on, keep alive the memory that torch has allocated for the ops' arguments, except `borrowed`."""
        self._borrowed_storages = borrowed

    def add_generated(self, address: int | None, run: Callable[..., None], args: Sequence[Any]) -> None:
        """A call of a kernel that Inductor made. It joins the open launch list if it can be called from there."""
        takes_only_words = all(isinstance(arg, Tensor) or type(arg) is int for arg in args)
        if self._program is not None and address and takes_only_words:
            with unguarded():
                words = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
                # The launch list owns its own outputs, and reuses their memory once their tensors have died.
                self._kept += (tensor for tensor in tensors_in(args) if _is_from_torch(tensor))
            if self._program.add_function(address, words):
                return
        self.add_python(partial(run, *args))

    def add_python(self, function: Callable[[], None]) -> None:
        """The function is called at each replay, between two launch lists."""
        self._program = None
        self._pieces.append(function)

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """A buffer for generated code, from the memory that the open launch list keeps reusing."""
        if self._program is None or 0 in shape:
            return None
        with unguarded():
            memory = self._program.empty(span(shape, strides) * dtype.itemsize, self._lend)
            return memory.view(dtype).as_strided(shape, strides)

    def torch_write(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        target, values = args[0], (*args, *kwargs.values())
        if not isinstance(target, Tensor) or self._is_refused(function, args, values):
            return False
        overlaps = any(aliases(other, [target]) for other in tensors_in(values[1:]))  # torch checks how
        if overlaps or 0 in target.stride() or not self._lower(function, target, args, kwargs):
            return False
        if self.footprint is not None:
            self.footprint.note(function, values, [target])
        return True

    def torch_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """Our ops stand in for the call where they give its very bits. Otherwise each replay makes it in Python."""
        values: Any = (*args, *kwargs.values())
        if self._is_refused(function, args, values):
            return result
        written, is_lowered = written_by(function, args, kwargs), False
        if type(result) is Tensor and not written:
            if _makes_a_constant(function, values):
                # The function may go on to write to its result, so each replay copies the constant.
                function, args, kwargs = aten.clone.default, (result.clone(),), {}
                values = str(result.shape), str(result.dtype), checksums([result])[0]
                self._kept += args
            out = self._like(result)
            if is_lowered := self._lower(function, out, args, kwargs):
                result = out
                if _is_from_torch(out):
                    self._kept.append(out)
        if not is_lowered:
            self.add_torch_call(TorchCall(function, args, kwargs, list(tensors_in(result))), function)
            self._kept += (each for each in tensors_in(result) if not aliases(each, written))
        if self.footprint is not None:
            self.footprint.note(function, values, written, result)
        return result

    def add_torch_call(self, call: TorchCall, function: Any) -> None:
        """It has been made once already."""
        key = function.overloadpacket.__name__, TORCH
        self.add_python(call)
        self.calls[key] += 1
        self._scope.add_calls({key: 1})

    def _is_refused(self, function: Any, args: Sequence[Any], values: Sequence[Any]) -> bool:
        tensors = list(tensors_in(values))
        if any(
            type(each) not in (Tensor, nn.Parameter) or each.layout != torch.strided or not each.is_cpu
            for each in tensors
        ):
            self.refuse(here("it computes with something other than a plain tensor on the CPU"))
        elif is_sized_by_values(function, args):
            self.refuse(here("it makes a tensor whose size must be read on the host"))
        elif torch.Tag.inplace_view in function.tags:
            self.refuse(here("it resizes a tensor"))
        elif function.overloadpacket is aten.lift_fresh and not _is_from_torch(args[0]):
            self.refuse(here("it computes with an array of NumPy's"))
        elif torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            self.refuse(here("gradients are enabled; call it under torch.no_grad()"))
        return self.problem is not None

    def _like(self, result: Tensor) -> Tensor:
        out = self.empty(result.shape, result.stride(), result.dtype)
        if out is None:
            return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cpu")
        return out

    def _lower(self, function: Any, out: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """These ops are not the function's own, so they are in neither its log nor its footprint."""
        before = self._borrowed_storages
        self._borrowed_storages = {each.untyped_storage() for each in tensors_in((*args, *kwargs.values()))}
        try:
            with self._scope.inner("replay", _Lowering(self._add)):
                return lower(function, out, args, kwargs, exact=True)
        finally:
            self._borrowed_storages = before

    def _record(self, function: Callable[[], Any], scope: Scope) -> None:
        self._scope = scope
        # Dynamo runs nothing compiled under the guard, so in `graph` each compiled part enters the guard itself.
        self.result = self._run_recorded(function, scope, guard=not scope.traits.compiles)
        self._borrowed_storages = None
        del self._scope

    def _replay_watched(self, piece: Callable[[], None], scope: Scope) -> None:
        """Launch by launch, so that each op has its own name and time."""
        if not isinstance(piece, _Launches):
            return piece()

        def each_launch() -> None:
            for index, op in enumerate(piece.program.launch_ops()):
                watched(op, scope, partial(piece.program.replay_launch, index))

        with_team(each_launch)

    def _own_bytes(self) -> int:
        storages = {tensor.untyped_storage() for tensor in tensors_in(self._kept)}
        kept = sum(storage.nbytes() for storage in storages)
        return super()._own_bytes() + sum(program.nbytes for program in self._programs) + kept

    def _lend(self, size: int) -> int:
        return 0 if self._slabs is None else self._slabs.lend(self._borrowed, size)

    def _add(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        if self._borrowed_storages is not None:
            for tensor in tensors_in(values):
                if _is_from_torch(tensor) and tensor.untyped_storage() not in self._borrowed_storages:
                    self._kept.append(tensor)
        kernel = first_kernel(op, self.device)
        if kernel is not None and kernel.program is not None:
            if not isinstance(self._program, kernel.program):
                self._program = kernel.program()
                self._programs.append(self._program)
                self._pieces.append(_Launches(self._program))
            add = partial(self._program.add, op.name, values, self._lend)
            if (result := watched(op.name, scope, add) if is_watched(scope) else add()) is not NotImplemented:
                self.calls[op.name, kernel.name] += 1
                for tally in scope.tallies:
                    tally[op.name, kernel.name] += 1
                return result
        self._program = None
        return self._add_break(op, scope, values)


class _Launches:
    def __init__(self, program: Program) -> None:
        self.program = program

    def __call__(self) -> None:
        self.program.replay()


class _Lowering:
    """An interceptor that adds each op's call straight to the launch list."""

    reaches_inner_scopes = False

    def __init__(self, add: Callable[[Op[..., Any], Scope, Values], Any]) -> None:
        self._add = add

    def __call__(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        return self._add(op, scope, values)


def _makes_a_constant(function: Any, values: Sequence[Any]) -> bool:
    if function.overloadpacket is aten.lift_fresh:
        return True
    is_pure = function.namespace == "aten" and torch.Tag.nondeterministic_seeded not in function.tags
    return is_pure and "empty" not in function.__name__ and not any(True for _ in tensors_in(values))


def _is_from_torch(tensor: Tensor) -> bool:
    """Whether torch's allocator made its memory. A launch list's outputs cannot be resized."""
    return tensor.untyped_storage().resizable()

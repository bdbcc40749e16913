"""The CPU back end: a piece is a native launch list, run in one call, without the GIL, in one parallel region."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphswitch.ops.runtime.registry import Op, Program, Values
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.trees import tensors_in

from .guard import unguarded
from .memory import span
from .recording import Recording, first_kernel


class CpuRecording(Recording):
    _program: Program | None = None
    _borrowed_storages: set[UntypedStorage] | None = None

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

    def _record(self, function: Callable[[], Any], scope: Scope) -> None:
        # Dynamo runs nothing compiled under the guard, so in `graph` each compiled part enters the guard itself.
        self.result = self._run_recorded(function, scope, guard=not scope.traits.compiles)
        self._borrowed_storages = None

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
                self._pieces.append(self._program.replay)
            if (result := self._program.add(op.name, values, self._lend)) is not NotImplemented:
                self.calls[op.name, kernel.name] += 1
                for tally in scope.tallies:
                    tally[op.name, kernel.name] += 1
                return result
        self._program = None
        return self._add_break(op, scope, values)


def _is_from_torch(tensor: Tensor) -> bool:
    """Whether torch's allocator made its memory. A launch list's outputs cannot be resized."""
    return tensor.untyped_storage().resizable()

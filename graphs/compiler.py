"""Functions under torch.compile, each as one graph and with a recompile limit of its own."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from graphswitch.ops.runtime import torch_internals
from graphswitch.ops.runtime.torch_internals import tree_leaves, tree_map_only

from .damaged_files import remove_damaged_files
from .guard import at_line
from .identity import describe
from .inductor import backend, missing_compiler
from .interrupts import holding_ctrl_c

OpenDims = Callable[..., Iterable[tuple[Tensor, int]]]
"""Given a function's arguments, names each (tensor, dim) whose size is dynamic, so that one compile serves all."""

_compile_lock = threading.RLock()
_dims_are_marked = ContextVar("graphswitch_dims_are_marked", default=False)


class CannotCompile(Exception):
    """Nothing has run. The message is the reason that the user sees."""


class _Unmarked(Exception):
    """Dynamo wants to compile again, for arguments whose open dims are not marked."""


class Compiled:
    """One function, compiled at its first call.

    With `open_dims`, all other sizes and all plain arguments are constants, and it must be called without
    gradients or autocast. Without, Dynamo works out what varies. If it `is_small`, its CPU code has one thread.
    """

    def __init__(
        self, function: Callable[..., Any], label: str, open_dims: OpenDims | None = None, is_small: bool = False
    ) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                raise CannotCompile("torch.compile is disabled here")
            return function(*args, **kwargs)

        def compile_graph(graph: Any, inputs: list[Any], **options: Any) -> Any:
            if open_dims is not None and not _dims_are_marked.get():  # as after torch.compiler.reset()
                raise _Unmarked
            return backend(label, graph, inputs, is_small)

        # Dynamo stops at eight compiles of one code object, so each function gets a copy of `call`'s.
        own_call = FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        options: Any = {"guard_filter_fn": _without_global_state} if open_dims else None
        self._run = torch.compile(
            own_call, fullgraph=True, dynamic=not open_dims, backend=compile_graph, options=options
        )
        self._open_dims = open_dims
        self._is_compiled = False
        self.problem: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_compiled:
            with suppress(_Unmarked):
                return self._attempt(args, kwargs)
        with _compile_lock:
            if problem := self.problem or missing_compiler() or torch_internals.incompatibility("compile"):
                raise CannotCompile(problem)
            if self._open_dims is not None:
                args = tree_map_only(Tensor, Tensor.detach, args)  # the marks must not stay on the caller's tensors
                for tensor, dim in self._open_dims(*args):
                    torch_internals.mark_unbacked(tensor, dim)
            token = _dims_are_marked.set(True)
            try:
                result = self._attempt(args, kwargs)
            finally:
                _dims_are_marked.reset(token)
            self._is_compiled = True
            return result

    def _attempt(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with holding_ctrl_c():  # Dynamo changes much of torch's state, and Python's way of running frames
                return self._run(*args, **kwargs)
        except (torch_internals.TorchDynamoException, torch_internals.FailOnRecompileLimitHit) as error:
            if isinstance(getattr(error, "inner_exception", None), _Unmarked):
                raise _Unmarked from None
            if not remove_damaged_files(error):
                self.problem = explain(error)
                self._is_compiled = False
                raise CannotCompile(self.problem) from error
        return self._attempt(args, kwargs)  # the damaged files are gone


def _without_global_state(guards: Sequence[Any]) -> list[bool]:
    """The thread count is among the global state, and does not shape the code."""
    return [guard.guard_type != "GLOBAL_STATE" for guard in guards]


def explain(error: Exception) -> str:
    if isinstance(error, torch_internals.FailOnRecompileLimitHit):
        return "it has been compiled for too many kinds of argument"
    cause = getattr(error, "inner_exception", error)
    first_line = str(cause).strip().partition("\n")[0]
    problem = f"torch.compile refused it ({first_line or type(cause).__name__})"
    frames = [frame for frame in getattr(error, "real_stack", None) or () if not _is_library(frame.filename)]
    return at_line(problem, frames[-1].filename, frames[-1].lineno) if frames else problem


def _is_library(file: str) -> bool:
    """Whether the file is torch's or graphswitch's."""
    return file.startswith(torch_internals.FOLDER) or any(
        getattr(module, "__file__", None) == file
        for name, module in list(sys.modules.items())
        if name.startswith("graphswitch")
    )


_specialised: dict[Hashable, Compiled] = {}


def specialised(
    function: Callable[..., Any], label: str, args: Sequence[Any], open_dims: OpenDims, is_small: bool = False
) -> Compiled:
    """The compile for arguments like these, which all callers share. The arguments must need no gradient."""
    dynamic = {(id(tensor), dim) for tensor, dim in open_dims(*args)}

    def form(tensor: Tensor) -> Hashable:
        shape = tuple(None if (id(tensor), dim) in dynamic else size for dim, size in enumerate(tensor.shape))
        strides = None if tensor.is_contiguous() else tensor.stride()
        return shape, strides, tensor.dtype, tensor.device, tensor.is_inference()

    key = function, describe(args, form)
    if key not in _specialised:  # another thread may get there first
        _specialised.setdefault(key, Compiled(function, label, open_dims, is_small))
    return _specialised[key]


class Variants:
    """A user's function. Arguments of another kind get another compile; their sizes and numbers may vary."""

    def __init__(self, function: Callable[..., Any], label: str) -> None:
        self._function, self._label = function, label
        self._compiled: dict[Hashable, Compiled] = {}

    def suiting(self, arguments: Any) -> Compiled:
        storages = [leaf.untyped_storage().data_ptr() for leaf in tree_leaves(arguments) if _has_memory(leaf)]
        # Dynamo assumes that tensors which shared no memory when it compiled never do.
        aliasing = tuple(map(storages.index, storages))
        key = torch.is_grad_enabled(), _kind(arguments), aliasing
        return self._compiled.get(key) or self._compiled.setdefault(key, Compiled(self._function, self._label))


def _has_memory(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and value.numel() > 0


def _kind(value: Any) -> object:
    """What is compiled in of an argument. Sizes and numbers are left out."""
    if isinstance(value, Tensor):
        return type(value), value.ndim, value.dtype, value.device, value.is_contiguous(), value.is_inference()
    if isinstance(value, list | tuple | dict):
        return type(value), *map(_kind, value.items() if isinstance(value, dict) else value)
    if isinstance(value, nn.Module):
        return id(value)
    return value if isinstance(value, str | bool) else type(value)

"""Lets a CPU recording take in compiled code: its calls of our ops, and of the kernels that Inductor generated."""

import ctypes
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType
from typing import Any

from graphswitch.ops.runtime.scope import active_scope

from .cpu import CpuRecording
from .recording import is_recording

# These allocate, view or check. Whatever goes through the first three is seen by the recording's guard.
_HARMLESS = {
    "torch",
    "aten",
    "extern_kernels",
    "device",
    "math",
    "inf",
    "nan",
    "empty_strided_cpu",
    "reinterpret_tensor",
    "assert_size_stride",
    "assert_alignment",
}


def cpu_recording() -> CpuRecording | None:
    """The CPU recording that this thread is making, if any."""
    scope = active_scope()
    if scope is not None and isinstance(scope.interceptor, CpuRecording) and is_recording(scope):
        return scope.interceptor
    return None


def expose_kernels(compiled: Any) -> str | None:
    """Make the kernels in one of Inductor's modules report to a recording.

    Returns why the module cannot be recorded, or None if it can.
    """
    call = getattr(compiled, "current_callable", None)
    namespace = getattr(call, "__globals__", {})
    if call is None or "async_compile" in namespace or "AsyncCompile" not in namespace:
        return "this version of torch lays out compiled code in an unknown way"
    if isinstance(allocate := namespace.get("empty_strided_cpu"), BuiltinFunctionType):
        namespace["empty_strided_cpu"] = partial(_empty, allocate)
    used_globals = set(call.__code__.co_names) & namespace.keys()
    for name in used_globals - _HARMLESS:
        if name.startswith("cpp_") and isinstance(namespace[name], BuiltinFunctionType):
            namespace[name] = _Kernel(namespace[name])
        elif not isinstance(namespace[name], _Kernel):
            return f"its compiled code calls {name}, which cannot be recorded"
    return None


def _empty(allocate: Callable[..., Any], *args: Any) -> Any:
    recording = cpu_recording()
    buffer = None if recording is None else recording.empty(*args)
    return allocate(*args) if buffer is None else buffer


class _Kernel:
    """A generated kernel that adds each of its calls to the recording that is being made."""

    def __init__(self, run: BuiltinFunctionType) -> None:
        self._run = run
        # The kernel's extension module also exports the C function that it wraps, under the same name.
        function = getattr(ctypes.CDLL(run.__self__.__file__), run.__name__, None)  # type: ignore[attr-defined]
        self._address = None if function is None else ctypes.cast(function, ctypes.c_void_p).value

    def __call__(self, *args: Any) -> None:
        if (recording := cpu_recording()) is not None:
            recording.add_generated(self._address, self._run, args)
        self._run(*args)

"""Notices, while a function is recorded, whatever it does that a replay would leave out."""

import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphswitch.ops.runtime.scope import user_frame
from graphswitch.ops.runtime.torch_internals import (
    DisableTorchDispatch,
    DisableTorchFunction,
    TorchDispatchMode,
    schema_of,
)
from graphswitch.ops.runtime.trees import tensors_in

from .identity import aliases
from .interrupts import holding_ctrl_c

# These reach a tensor's memory without passing torch's dispatcher.
_HOST_READS = frozenset(
    {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "__reduce_ex__"}
    | {"__repr__", "__format__", "apply_", "map_"}
)
_VIEWS_IN_PLACE = "squeeze_", "unsqueeze_", "t_", "transpose_", "detach_"


class Listener(Protocol):
    def refuse(self, problem: str) -> None: ...


class Recorder(Listener, Protocol):
    def torch_write(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Asked before each call that writes to its first argument. True says that it has made the call itself."""

    def torch_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """Told of each other call that computes something. Returns the result, or one of the same values."""


def at_line(problem: str, file: str, line: int | None) -> str:
    source = linecache.getline(file, line or 0).strip()
    return f"{problem} at {file}:{line}" + (f" (`{source}`)" if source else "")


def here(problem: str) -> str:
    """The problem, with the user's line that is running."""
    frame, _ = user_frame()
    return problem if frame is None else at_line(problem, frame.f_code.co_filename, frame.f_lineno)


@contextmanager
def guarded(listener: Recorder) -> Iterator[None]:
    """Tells the listener of each torch call and each read on the host."""
    with holding_ctrl_c(), _HostReadMode(listener), _DispatchMode(listener):
        yield


def noticing_host_reads(listener: Listener) -> TorchFunctionMode:
    """Notices only the reads that bypass torch's dispatcher, such as `tolist`."""
    return _HostReadMode(listener)


@contextmanager
def unguarded() -> Iterator[None]:
    """Hides our own torch calls from the guard."""
    with DisableTorchFunction(), DisableTorchDispatch():
        yield


class _HostReadMode(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _HOST_READS:
            self._listener.refuse(here("it reads a tensor on the host"))
        elif name == "__set__":
            self._listener.refuse(here("it assigns to an attribute of a tensor"))
        return func(*args, **(kwargs or {}))


class _DispatchMode(TorchDispatchMode):
    def __init__(self, listener: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "graphswitch":  # one of our ops, called by compiled code
            return func(*args, **kwargs)
        if func.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in func.tags:
            with unguarded():
                if self._listener.torch_write(func, args, kwargs):
                    return args[0]
        result = func(*args, **kwargs)
        with unguarded():
            if isinstance(result, bool | int | float | complex):
                self._listener.refuse(here("it reads a tensor on the host"))
            elif not _only_views(func, (*args, *kwargs.values()), result):
                return self._listener.torch_call(func, args, kwargs, result)
        return result


def _only_views(function: Any, values: Sequence[Any], result: Any) -> bool:
    """Judged by the result, since `reshape`, `to` and `contiguous` copy only when they must."""
    if schema_of(function).is_mutable or function.overloadpacket is torch.ops.aten.lift_fresh:
        return torch.Tag.inplace_view in function.tags and function.__name__.startswith(_VIEWS_IN_PLACE)
    given: list[Tensor] = list(tensors_in(values))
    return result is not None and all(aliases(made, given) for made in tensors_in(result))

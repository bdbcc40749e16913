"""A function of ops, recorded once: pieces that a back end replays, with breaks for Python between them."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from graphswitch.ops.runtime.profiling import is_watched, watched
from graphswitch.ops.runtime.registry import Kernel, Op, Program, Values
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.torch_internals import below_swapping, incompatibility, tree_leaves, tree_map_only
from graphswitch.ops.runtime.trees import tensors_in

from .footprint import Footprint
from .guard import guarded, here, unguarded
from .identity import aliases, describe, form, placement
from .interrupts import holding_ctrl_c
from .memory import Slabs

_LOG_BYTES = 2048  # about what one call takes in the log


class Recording:
    """Runs a function once, for real, and can then replay it on the same memory. Each back end is a subclass.

    Attributes:
        result: what the function returned. Each replay overwrites its tensors.
        problem: why it cannot be replayed, if so.
        footprint: what it touched. Our own functions are trusted and have none.
        calls: how many calls its pieces make, by (op, kernel).
        log: each call's op and arguments as they were, by which `gs.verify` knows a stale recording.
        nbytes: about how much memory it holds, apart from the slabs that it shares.
    """

    reaches_inner_scopes = True
    padding_changes_bits = False

    def __init__(self, function: Callable[[], Any], scope: Scope, device: torch.device, slabs: Slabs | None) -> None:
        self.device = device
        self.result: Any = None
        self.problem: str | None = None
        self.footprint = Footprint() if slabs is None else None
        self.calls: Counter[tuple[str, str]] = Counter()
        self.log: list[tuple[Op[..., Any], list[Hashable]]] = []
        self._pieces: list[Callable[[], None] | Break] = []
        self._programs: list[Program] = []
        self._kept: list[Any] = []  # tensors whose addresses a piece holds
        self._slabs = slabs
        self._borrowed: dict[int, Tensor] = {}  # the slabs that it uses, by address
        self._kernels: dict[Op[..., Any], tuple[Kernel, ...]] = {}
        self._thread: int | None = None  # the thread whose op calls are being recorded
        self._is_guarded = False
        if (reason := incompatibility("capture")) is not None:
            self.problem, self.result = reason, function()
        else:
            with holding_ctrl_c():
                self._record(function, scope)
        self.nbytes = self._own_bytes() + _LOG_BYTES * len(self.log)

    @property
    def slab_bytes(self) -> int:
        return sum(map(len, self._borrowed.values()))

    def is_current(self) -> bool:
        """False once an op's kernels have changed, or memory that it uses has moved."""
        same_kernels = all(op.kernels is kernels for op, kernels in self._kernels.items())
        return same_kernels and (self.footprint is None or self.footprint.is_in_place())

    def replay(self, scope: Scope) -> None:
        is_profiled = is_watched(scope)
        for piece in self._pieces:
            if isinstance(piece, Break):
                piece.run(scope)
            elif is_profiled:
                self._replay_watched(piece, scope)
            else:
                piece()
        scope.add_calls(self.calls)

    def __call__(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        if not is_recording(scope):
            return op.run_kernel(scope, values)
        self._thread = None  # the ops that a Python kernel calls are not recorded
        try:
            with unguarded() if self._is_guarded else nullcontext():
                self._kernels |= {each: each.kernels for each in (op, *op.fuses)}
                self.log.append((op, logged(values)))
                result = self._add(op, scope, values)
                if self.footprint is not None:
                    self.footprint.note(op, values, op.mutated(values), result)
                return result
        except Exception:
            self.refuse(here(f"it carries on after an error in {op.name}"))
            raise
        finally:
            self._thread = threading.get_ident()

    def refuse(self, problem: str) -> None:
        self.problem = self.problem or problem

    def torch_write(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        return False

    def torch_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        raise NotImplementedError

    def _record(self, function: Callable[[], Any], scope: Scope) -> None:
        raise NotImplementedError

    def _replay_watched(self, piece: Callable[[], None], scope: Scope) -> None:
        watched("replay", scope, piece, is_timed=False)

    def _own_bytes(self) -> int:
        results = tree_leaves([piece.result for piece in self._pieces if isinstance(piece, Break)])
        return sum(tensor.nbytes for tensor in tensors_in(results))

    def _add(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        """Add one call to the open piece, or a break after it."""
        raise NotImplementedError

    def _run_recorded(self, function: Callable[[], Any], scope: Scope, *, guard: bool) -> Any:
        self._thread = threading.get_ident()
        self._is_guarded = guard
        try:
            with scope.inner(scope.mode, self), guarded(self) if guard else nullcontext():
                return function()
        finally:
            self._thread = None

    def _add_break(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        result = op.run_kernel(scope, values)
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self.refuse(here(f"the op {op.name} returns a Python value, which is a read on the host,"))
            return result
        # Each replay overwrites the result, so it is copied, unless it is a tensor that the op mutates anyway.
        mutated = op.mutated(values)
        result = tree_map_only(Tensor, lambda t: t if aliases(t, mutated) else t.clone(), result)
        self._pieces.append(Break(op, values, result))
        return result


def is_recording(scope: Scope) -> bool:
    recording = scope.interceptor
    return isinstance(recording, Recording) and recording._thread == threading.get_ident() and not recording.problem


def logged(values: Values) -> list[Hashable]:
    return [describe(value, placement) for value in values]


def first_kernel(op: Op[..., Any], device: torch.device) -> Kernel | None:
    return next((kernel for kernel in op.kernels if kernel.device == device.type), None)


def copy_result(static: Any, fresh: Any, source: str) -> None:
    """Put a new result into the tensors of the recorded one."""
    if describe(static, form) != describe(fresh, form):
        raise RuntimeError(f"the shape or dtype of what {source} returns has changed since it was captured")
    for old, new in zip(tree_leaves(static), tree_leaves(fresh), strict=True):
        if isinstance(old, Tensor) and placement(old) != placement(new):
            old.copy_(new)


class Break:
    """An op that runs in Python at each replay, on the recorded arguments and into the recorded result."""

    def __init__(self, op: Op[..., Any], values: Values, result: Any) -> None:
        self._op = op
        self.result = result
        # This copies the lists among the arguments, which the caller may reuse.
        self._values = tree_map_only(Tensor, lambda tensor: tensor, values)

    def run(self, scope: Scope) -> None:
        with scope.inner(scope.mode) if scope.interceptor else nullcontext(scope) as direct, below_swapping():
            copy_result(self.result, self._op.run_kernel(direct, self._values), f"the op {self._op.name}")

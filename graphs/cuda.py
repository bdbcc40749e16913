"""The CUDA back end: a piece is a `torch.cuda.CUDAGraph`."""

import gc
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from graphswitch.eager.cuda.shortage import is_shortage, with_room
from graphswitch.ops.runtime.registry import Op, Values
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.torch_internals import tree_leaves, tree_map_only
from graphswitch.ops.runtime.trees import tensors_in

from .guard import here
from .recording import Break, Recording, copy_result, first_kernel
from .torch_calls import is_sized_by_values, written_by

_RETRY_SECONDS = 10  # before a capture that lacked memory is tried again


class Turns:
    """A lock that orders its holders' work on the GPU too, whatever stream each is on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.RLock()
        self._last_holder_done = torch.cuda.Event()

    @contextmanager
    def take(self) -> Iterator[torch.cuda.Stream]:
        with self._lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            stream.wait_event(self._last_holder_done)
            try:
                yield stream
            finally:
                self._last_holder_done.record(stream)


class _DeviceState:
    """What one GPU's graphs share. They have one memory pool, so they take turns.

    cuBLAS gets a workspace for a stream at its first matmul there, and torch frees it when any graph of that stream
    dies, or when Inductor records one. So nothing but captures runs on `capture_stream`: its workspace then lies in
    the pool, where freed memory stays mapped for the graphs that still point to it.
    """

    def __init__(self, device: torch.device) -> None:
        # torch shares out 32 streams of each priority, and users seldom ask for the high one.
        self.side_stream = torch.cuda.Stream(device, priority=-1)
        self.capture_stream = torch.cuda.Stream(device, priority=-1)
        self.turn = Turns(device).take
        self._device = device

    @cached_property
    def anchor(self) -> torch.cuda.CUDAGraph:
        """A graph that keeps the memory pool alive, since a pool ends with its last graph."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=None, capture_error_mode="thread_local")
        try:
            torch.zeros(1, device=self._device)
        finally:
            graph.capture_end()
        return graph


_devices: dict[torch.device, _DeviceState] = {}


class CudaRecording(Recording):
    """The one real run is the warm-up, on a side stream. The capture that follows executes nothing.

    Results are copied out of the pool within the graph, since the pool's other graphs may overwrite it.
    """

    padding_changes_bits = True  # cuBLAS chooses its kernel by the row count
    _graph: torch.cuda.CUDAGraph | None = None
    _breaks: Iterator[Break] | None = None  # while capturing, the warm-up's breaks that are still to come
    _expires = math.inf

    def is_current(self) -> bool:
        return super().is_current() and time.monotonic() < self._expires

    def replay(self, scope: Scope) -> None:
        with self._shared.turn():
            super().replay(scope)

    def torch_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        # Only the first result is checked, since torch's attention also returns a seed on the CPU.
        values, first_result = (*args, *kwargs.values()), islice(tensors_in(result), 1)
        if any(tensor.device != self.device for tensor in (*tensors_in(values), *first_result)):
            name = function.overloadpacket.__name__
            self.refuse(here(f"it computes with a tensor that is not on {self.device}, in torch's {name}"))
        elif is_sized_by_values(function, args):
            self.refuse(here("it makes a tensor whose size must be read on the host"))
        elif self.footprint is not None:
            self.footprint.note(function, values, written_by(function, args, kwargs), result)
        return result

    def _record(self, function: Callable[[], Any], scope: Scope) -> None:
        self._shared = _devices.get(self.device) or _devices.setdefault(self.device, _DeviceState(self.device))
        side = self._shared.side_stream
        with self._shared.turn() as stream:
            side.wait_stream(stream)
            try:
                with torch.cuda.stream(side):
                    # Dynamo does not run compiled code under the guard; it has refused host reads itself.
                    result = self._run_recorded(function, scope, guard=not scope.traits.compiles)
                    self.result = tree_map_only(Tensor, Tensor.clone, result)
                if self.problem is None:
                    self._capture(function, scope)
            finally:
                stream.wait_stream(side)

    def _own_bytes(self) -> int:
        """The graphs' own pool is left out, since all of them share it."""
        return super()._own_bytes() + sum(tensor.nbytes for tensor in tensors_in(tree_leaves(self.result)))

    def _capture(self, function: Callable[[], Any], scope: Scope) -> None:
        breaks = [piece for piece in self._pieces if isinstance(piece, Break)]
        footprint, self.footprint = self.footprint, None  # the warm-up has noted the calls
        was_collecting = gc.isenabled()
        gc.disable()  # collecting another graph in the middle of a capture would spoil it
        try:
            with torch.cuda.stream(self._shared.capture_stream):
                # The allocator cannot give back its spare memory during a capture, so it may well run out.
                with_room(partial(self._try_to_capture, function, scope, breaks))
        except (RuntimeError, MemoryError) as error:
            self._pieces = []
            if is_shortage(error):
                self.problem = "the GPU has no memory for it just now"
                self._expires = time.monotonic() + _RETRY_SECONDS
            first_line = str(error).strip().partition("\n")[0]
            self.refuse(f"CUDA could not capture it ({first_line})")
        finally:
            self.footprint = footprint
            self._breaks = None
            if was_collecting:
                gc.enable()

    def _try_to_capture(self, function: Callable[[], Any], scope: Scope, breaks: Sequence[Break]) -> None:
        self._pieces = []
        self.log = []
        self.problem = None
        self._breaks = iter(breaks)
        unreported = Scope(scope.mode, strict=False, parent=None, invariant=scope.invariant)
        unreported.report.fallbacks = list(scope.reports[-1].fallbacks)  # the warm-up has warned of these
        self._begin_graph()
        try:
            copy_result(self.result, self._run_recorded(function, unreported, guard=False), "the function")
        finally:
            self._end_graph()
        self.calls.update(unreported.tallies[0])

    def _add(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        kernel = first_kernel(op, self.device)
        is_ours = op.is_built_in if kernel is None else kernel.native
        if is_ours:  # our kernels and definitions read nothing on the host, so they can be captured
            return op.run_kernel(scope, values)
        if self._breaks is None:
            return self._add_break(op, scope, values)
        if (warmed := next(self._breaks, None)) is None:
            raise RuntimeError("it called other ops than in the warm-up")
        self._end_graph()
        self._pieces.append(Break(op, values, warmed.result))
        self._begin_graph()
        return warmed.result

    def _begin_graph(self) -> None:
        pool = self._shared.anchor.pool()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        self._graph = graph

    def _end_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.capture_end()
            self._pieces.append(graph.replay)

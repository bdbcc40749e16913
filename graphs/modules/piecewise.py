"""Runs a partitioned step: its static pieces are compiled if asked for, and captured. Python runs the others."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

from graphswitch.eager.cpu import capped_threads, identities
from graphswitch.graphs.compiler import CannotCompile
from graphswitch.graphs.memory import Slabs
from graphswitch.graphs.policy import Action, CapturePolicy
from graphswitch.graphs.recording import Recording
from graphswitch.graphs.runner import Bucket, IdleBuckets, record
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.torch_internals import example_of, size_hint

from .compiling import compile_pieces, dense_order
from .partition import Partition, Piece

# On the CPU, a capture saves microseconds for each call, and runs generated code and torch's calls on one thread.
_MAX_MEAN_SIZE = 1 << 16  # elements


class _Step(NamedTuple):
    """A piece, with the places of its inputs and outputs among the values of a run."""

    run: Callable[..., Sequence[Any]]
    inputs: list[int]
    outputs: list[int]
    is_static: bool
    copied: dict[int, list[int]]  # the inputs that are loose tensors, by number, each with the order of its dims


class _Captured(NamedTuple):
    recording: Recording
    buffers: list[tuple[int, Tensor]]  # each with the place of the value that is copied there


@dataclass
class _Capture:
    """One bucket's recordings, by the number of their piece. A size that comes only once is not worth capturing."""

    policy: CapturePolicy = field(default_factory=partial(CapturePolicy, runs_first=1))
    pieces: dict[int, _Captured] = field(default_factory=dict)
    memory: set[Any] = field(default_factory=set)  # the storages that each replay overwrites
    kept: object = None
    nbytes: int = 0


class Weights(NamedTuple):
    """What a step reads besides its inputs, such as quantised copies. A capture keeps `owner` alive."""

    version: Hashable = None
    owner: object = None


class Piecewise:
    """One graph of Dynamo's. It holds no weight and no capture. Raises NotStatic.

    Attributes:
        problem: why its pieces are not compiled, if they were to be.
    """

    def __init__(self, graph: GraphModule, label: str, compiles: bool) -> None:
        partition = Partition(graph)
        pieces = list(partition.pieces())
        places = {node: place for place, node in enumerate(partition.placeholders)}
        for piece in pieces:
            places |= {node: len(places) + index for index, node in enumerate(piece.outputs)}
        self._device, self._room = partition.device, [None] * (len(places) - len(partition.placeholders))
        self._fixed = sorted(places[node] for node in partition.fixed)
        self._buckets = [places[node] for node in partition.buckets]
        self._results = [places[node] for node in partition.results]
        self._mean_size = _as_function(partition.mean_size(), [example_of(node) for node in partition.buckets])

        def orders(piece: Piece) -> dict[int, list[int]]:
            loose = [(i, example_of(node)) for i, node in enumerate(piece.inputs) if node in partition.loose]
            return {i: dense_order(each) for i, each in loose if isinstance(each, Tensor) and piece.is_static}

        copied = list(map(orders, pieces))
        runs: list[Callable[..., Any]] = [piece.module.forward for piece in pieces]
        self.problem: str | None = None
        if compiles:
            size = partition.mean_size()
            is_small = not free_symbols(size) and size_hint(size) <= _MAX_MEAN_SIZE
            try:
                runs = compile_pieces(pieces, copied, label, is_small)
            except CannotCompile as problem:
                self.problem = str(problem)
        self._mode = "graph" if compiles and self.problem is None else "replay"
        self._steps = [
            _Step(
                run,
                [places[node] for node in piece.inputs],
                [places[node] for node in piece.outputs],
                piece.is_static,
                order,
            )
            for run, piece, order in zip(runs, pieces, copied, strict=True)
        ]

    def run(
        self, inputs: Sequence[Any], scope: Scope, buckets: IdleBuckets, weights: Weights
    ) -> tuple[list[Any], str | None]:
        """The results, and why the step was not captured or replayed, if so."""
        values, sizes = [*inputs, *self._room], tuple(inputs[place] for place in self._buckets)
        if scope.audit is not None:
            return self._run_uncaptured(values, scope), None
        if self._device.type == "cpu" and self._mean_size(sizes) > _MAX_MEAN_SIZE:
            return self._run_uncaptured(values, scope), "its tensors are so large that a capture would gain nothing"
        fixed = [inputs[place] for place in self._fixed]
        anchor = identities([], [], fixed), weights.version
        with buckets.leased((self, sizes, torch.is_inference_mode_enabled()), list) as bucket:
            capture = _capture_in(bucket, anchor)
            action = capture.policy.action(has_current_capture=bool(capture.pieces))
            if action is Action.RUN:
                why = capture.policy.problem or "it has not yet run twice on the same sizes and weights"
                return self._run_uncaptured(values, scope), why
            if action is Action.REPLAY:
                self._replay(values, scope, capture)
            else:
                self._capture(values, scope, capture)
                capture.memory -= {tensor.untyped_storage() for tensor in fixed}
                capture.kept = weights.owner
            results = _owned([values[place] for place in self._results], capture.memory)
            if capture.policy.problem is not None:
                bucket.captures[anchor] = _Capture(capture.policy)
            return results, capture.policy.problem

    def _run_uncaptured(self, values: list[Any], scope: Scope) -> list[Any]:
        with scope.inner("replay"), capped_threads():
            for step in self._steps:
                inputs = [values[place] for place in step.inputs]
                for index, order in step.copied.items():
                    if not inputs[index].permute(order).is_contiguous():
                        inputs[index] = _dense_copy(inputs[index], order)
                _store(values, step.outputs, step.run(*inputs))
        return [values[place] for place in self._results]

    def _capture(self, values: list[Any], scope: Scope, capture: _Capture) -> None:
        """It is a real run. The capture is whole, or else has a problem."""
        pieces = {}
        problems: list[str] = []
        for number, step in enumerate(self._steps):
            inputs = [values[place] for place in step.inputs]
            if not step.is_static:
                with scope.inner("replay"):
                    _store(values, step.outputs, step.run(*inputs))
                continue
            for index, order in step.copied.items():
                inputs[index] = _dense_copy(inputs[index], order)
            with scope.inner(self._mode) as inner, capped_threads():
                recording = record(partial(step.run, *inputs), inner, self._device, Slabs())
            _store(values, step.outputs, recording.result)
            pieces[number] = _Captured(recording, [(step.inputs[index], inputs[index]) for index in step.copied])
            if recording.problem:
                problems.append(recording.problem)
        tensors = [each for piece in pieces.values() for each in piece.recording.result]
        tensors += [buffer for piece in pieces.values() for _, buffer in piece.buffers]
        capture.memory = {each.untyped_storage() for each in tensors if isinstance(each, Tensor)}
        capture.policy.note(problems[0] if problems else None)
        if not problems:
            capture.pieces = pieces
            capture.nbytes = sum(piece.recording.nbytes + piece.recording.slab_bytes for piece in pieces.values())
            scope.count("captures")

    def _replay(self, values: list[Any], scope: Scope, capture: _Capture) -> None:
        with scope.tallied_at_the_end() as inner:
            for number, step in enumerate(self._steps):
                if step.is_static:
                    recording, buffers = capture.pieces[number]
                    for place, buffer in buffers:
                        buffer.copy_(values[place])
                    recording.replay(inner)
                    _store(values, step.outputs, recording.result)
                else:
                    _store(values, step.outputs, step.run(*[values[place] for place in step.inputs]))


def _capture_in(bucket: Bucket, anchor: Hashable) -> _Capture:
    """A new one, if the weights have moved or an op's kernels have changed."""
    capture: _Capture | None = bucket.captures.get(anchor)
    if capture is None or not all(piece.recording.is_current() for piece in capture.pieces.values()):
        bucket.captures.clear()
        capture = bucket.captures[anchor] = _Capture()
    return capture


def _store(values: list[Any], places: list[int], results: Sequence[Any]) -> None:
    if places:  # a piece's outputs lie side by side
        values[places[0] : places[-1] + 1] = results


def _dense_copy(tensor: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _owned(results: list[Any], overwritten: set[Any]) -> list[Any]:
    """With copies of those that the next replay would overwrite. Results that share memory still do."""
    storages = [each.untyped_storage() if isinstance(each, Tensor) else None for each in results]
    uses = Counter(storage for storage in storages if storage in overwritten)
    copies = {storage: storage.clone() for storage, count in uses.items() if storage is not None and count > 1}
    for index, (tensor, storage) in enumerate(zip(results, storages, strict=True)):
        if storage in copies:
            results[index] = tensor.new_empty(0).set_(
                copies[storage], tensor.storage_offset(), tensor.shape, tensor.stride()
            )
        elif storage in uses:
            results[index] = tensor.clone()
    return results


def _as_function(size: Any, symbols: list[Any]) -> Callable[[tuple[int, ...]], int]:
    """A symbolic size, as a function of the symbols' values."""
    if not free_symbols(size):
        constant = size_hint(size)
        return lambda values: constant
    expression, names = size.node.expr, [symbol.node.expr for symbol in symbols]
    return lru_cache(64)(lambda values: int(expression.subs(dict(zip(names, values, strict=True)))))

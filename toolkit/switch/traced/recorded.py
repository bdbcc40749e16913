"""Traces a model's step for one bucket, and checks a replay of it against a real step."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from graphswitch.eager.cpu import identities
from graphswitch.graphs.identity import PLAIN
from graphswitch.graphs.traces.tracer import NotStatic, trace
from graphswitch.models.inspection.shallow_copy import shallow_copy
from graphswitch.models.inspection.snapshot import Snapshot
from graphswitch.models.internals import Cache
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.tolerance import is_close, model_error, same_values
from graphswitch.ops.runtime.torch_internals import tree_flatten, tree_leaves, tree_unflatten
from graphswitch.switch.swapped.beams import current_beams
from graphswitch.switch.swapped.dispatch import current_swap
from graphswitch.switch.swapped.quantised_weights import QuantisedCopies

from .state import State, make_plain, make_static, with_tensors
from .static_buffers import StaticBuffers
from .step import Step

Call = Callable[[Any, dict[str, Any]], Any]
"""Runs a model's own code on some arguments."""

is_tracing = ContextVar("graphswitch_tracing", default=False)
_NONZERO_PADDING = 77.0


class TracedStep:
    """It is traced on a shallow copy of the model, so a step that changes its modules leaves no mark. Raises NotStatic.

    Attributes:
        checked: the ranges of sizes (`Step.neighbourhood`) in which it has agreed with a real step.
        read: for each tensor among the arguments, whether the step reads it.
    """

    def __init__(self, model: Any, call: Call, step: Step, static: StaticBuffers, scope: Scope) -> None:
        model_copy, first = shallow_copy(model), len(step.tensors)
        before, buffers = Snapshot(model_copy, (), counts_writes=False), static.tensors
        cache = with_tensors(step.cache, iter(buffers[first:]))
        layers = State(cache).layers
        make_static(layers, buffers[-1])
        if step.beams > 1 and (beams := current_beams()) is not None:
            pairs = zip(step.state.places, buffers[first:], strict=False)
            beams.note_equal(buffer for place, buffer in pairs if place.kind == "source")

        def run() -> list[Tensor]:
            leaves, self._structure = tree_flatten(call(model_copy, step.arguments(buffers[:first], cache)))
            make_plain(layers)
            self._replaced, tensors = _replaced_in(State(cache), step.state, buffers[first:])
            self._leaves = [_source_of(leaf, cache, buffers[:first], tensors) for leaf in leaves]
            return tensors

        copies = _current_copies()
        token = is_tracing.set(True)
        try:
            self.trace = trace(run, buffers, scope)
        finally:
            is_tracing.reset(token)
        if not before.is_back(model_copy):
            raise NotStatic("it keeps a state in its modules")
        self.read = [value.memory in self.trace.used for value in self.trace.inputs[:first]]
        if any(v.memory in node.written for node in self.trace.nodes for v in self.trace.inputs[:first]):
            raise NotStatic("it writes to its arguments")
        self.checked: set[tuple[int, ...]] = set()
        self._weights = [value.kept for value in self.trace.outside if value.kept is not None]
        self._places = identities([], [], self._weights)
        self._copies = [(matrix, copies.of(matrix)) for matrix in list(copies.used.values())] if copies else []

    def is_current(self) -> bool:
        copies = _current_copies()
        has_same_copies = all(copies and _codes(copies.of(matrix)) is _codes(copy) for matrix, copy in self._copies)
        return has_same_copies and identities([], [], self._weights) == self._places

    def play(self, static: StaticBuffers, scope: Scope) -> Sequence[Tensor]:
        held = [weight.untyped_storage() for weight in self._weights]  # noqa: F841 - whatever becomes of the model
        outputs: Sequence[Tensor] = static.player.play(scope)
        return outputs

    def replaced(self, outputs: Sequence[Tensor]) -> dict[int, Tensor]:
        return dict(zip(self._replaced, outputs, strict=False))

    def result(self, step: Step, outputs: Sequence[Tensor]) -> Any:
        def leaf(kind: str, value: Any) -> Any:
            if kind == "plain":
                return value
            if kind == "cache":
                return step.cache
            if kind == "argument":
                return step.tensors[value]
            output = outputs[value]
            has_rows = output.ndim > 0 and len(output) == step.bucket.rows
            return (output[: step.rows] if has_rows else output).clone()

        return tree_unflatten([leaf(*each) for each in self._leaves], self._structure)

    def check(self, model: Any, call: Call, step: Step, static: StaticBuffers, scope: Scope) -> None:
        """Padding must change no bit, and the results must be those of the model's own code, within rounding."""
        state, runs = step.state, []
        pairs = zip(state.places, state.tensors, strict=True)
        cache = with_tensors(step.cache, (t if place.kind != "fixed" else t.clone() for place, t in pairs))
        expected = _tensors(call(model, step.given(cache)))
        after = State(cache)
        next_length = state.length + 1 if state.length else 0  # a cache of states alone has no length
        if after.skeleton != state.skeleton or after.length != next_length:
            raise NotStatic("a real step changes its cache in another way than the capture")
        expected += [
            t[:, :, -1:] if p.kind == "growing" else t for p, t in zip(after.places, after.tensors, strict=True)
        ]
        for padding in (_NONZERO_PADDING, 0):
            static.load_arguments(step, self.read)
            static.load_state(step, padding)
            outputs = self.play(static, scope)
            runs.append(_tensors(self.result(step, outputs)) + static.newest(step, self.replaced(outputs)))
        if not all(map(same_values, *runs)):
            raise NotStatic("it lets padding into its result")
        allowed = model_error({t.dtype for t in (*expected, *self._weights) if t.is_floating_point()})
        replayed = runs[-1]
        agree = same_values if step.is_exact else lambda ours, real: is_close(ours, real, allowed)
        if len(replayed) != len(expected) or not all(map(agree, replayed, expected)):
            raise NotStatic("a capture of it did not give a real step's result")
        self.checked.add(step.neighbourhood)


def _replaced_in(after: State, before: State, buffers: Sequence[Tensor]) -> tuple[list[int], list[Tensor]]:
    if after.skeleton != before.skeleton:
        raise NotStatic("it changes more in its cache than tensors")
    replaced = [index for index, tensor in enumerate(after.tensors) if tensor is not buffers[index]]
    for index in replaced:
        new, old = after.tensors[index], buffers[index]
        if after.places[index].kind != "fixed" or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise NotStatic(f"its cache's {after.places[index].name} changes shape")
    return replaced, [after.tensors[index] for index in replaced]


def _source_of(leaf: Any, cache: Cache, arguments: Sequence[Tensor], outputs: list[Tensor]) -> tuple[str, Any]:
    """Where a part of the result comes from. A new tensor joins the outputs."""
    if leaf is cache:
        return "cache", None
    if isinstance(leaf, PLAIN):
        return "plain", leaf
    if not isinstance(leaf, Tensor):
        raise NotStatic(f"it returns a {type(leaf).__name__}")
    if given := [index for index, argument in enumerate(arguments) if argument is leaf]:
        return "argument", given[0]
    outputs.append(leaf)
    return "output", len(outputs) - 1


def _tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _current_copies() -> QuantisedCopies | None:
    swap = current_swap()
    return None if swap is None else swap.copies


def _codes(copy: Any) -> Any:
    return copy and copy.codes

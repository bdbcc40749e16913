"""Runs each call of a model in the fastest way that gives its answer: decoder, traced, swapped or stock."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from graphswitch.eager.cpu import tune_for, with_team
from graphswitch.graphs import idle
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.models.inspection.reading import check_kernels_exist, check_transformers
from graphswitch.models.internals import GenerationMixin, PreTrainedModel
from graphswitch.models.quantised.quantising import rounding_of
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import Scope, active_scope
from graphswitch.ops.runtime.torch_internals import incompatibility

from .decoder.body import is_described_body
from .decoder.checks import check_plain_run
from .decoder.forward import parameters_of, prepare_forward
from .decoder.paged_cache import is_paged
from .swapped.dispatch import as_own_code, current_swap, is_own_code, with_swap
from .swapped.heavy_ops import swap_for
from .swapped.limits import limits_in
from .swapped.rounding import RoundedWeights
from .traced.step import continued_cache, decoding_rows
from .traced.steps import run_traced

T = TypeVar("T")
Method = Callable[..., Any]

_WAYS = ("decoder", "traced", "swapped")
_MAX_TEAM_ROWS = 8


class _Outcome:
    """How one `generate` call, or one direct call, ran. The report counts it once, under the fastest way it took."""

    def __init__(self, is_counted: bool) -> None:
        self.is_counted = is_counted
        self.ways: set[str] = set()
        self.reasons: dict[str, str] = {}  # by their causes, so that a model and its body give each once
        self.is_untraced = False
        self.refused: dict[nn.Module, str] = {}  # why the decoder refused each model, since asking again is slow

    def note(self, way: str, scope: Scope) -> None:
        if self.is_counted and not self.ways:
            scope.count("accelerated")
        self.ways.add(way)

    def report(self, scope: Scope) -> None:
        if self.is_counted and self.ways:
            way = min(self.ways, key=_WAYS.index)
            if way == "swapped" and scope.traits.captures and not self.is_untraced:
                self.reasons[""] = "not traced, because it decodes no token on a cache of transformers'"
            scope.count_way(way, () if way == "decoder" else self.reasons.values())


_outcome: ContextVar[_Outcome | None] = ContextVar("graphswitch_outcome", default=None)
_running: ContextVar[object] = ContextVar("graphswitch_running", default=None)
_is_reported = ContextVar("graphswitch_reported", default=False)  # inside a fallback that has been reported


def switching_scope() -> Scope | None:
    """The scope in which to take over a call, or None if the call should run on stock with no warning."""
    scope = active_scope()
    return None if scope is None or not scope.traits.switches or _is_reported.get() else scope


def on_stock(scope: Scope, reason: str, run: Callable[[], T], may_raise: bool = True) -> T:
    scope.fall_back(reason, may_raise)
    return _with_value(_is_reported, True, partial(unswapped, run))


def unswapped(run: Callable[[], T]) -> T:
    if current_swap() is None:
        return run()
    return with_swap(None, run)


def as_one_call(scope: Scope, run: Callable[[], T], is_counted: bool = True) -> T:
    """The model calls that `run` makes count as one, or as none."""
    if _outcome.get() is not None:
        return run()
    outcome = _Outcome(is_counted)
    try:
        return _with_value(_outcome, outcome, run)
    finally:
        outcome.report(scope)
        if "traced" in outcome.ways:
            idle.trim()


def call_model(scope: Scope, stock: Method, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`stock` takes the model and the arguments, and runs the model's own code."""
    if is_own_code():
        return stock(model, *args, **kwargs)
    return as_one_call(scope, partial(_with_value, _running, model, partial(_call, scope, stock, model, args, kwargs)))


def is_running(model: object) -> bool:
    """Whether this code is within a call of that model which has already found its way."""
    return _running.get() is model


def _call(scope: Scope, stock: Method, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outcome = _outcome.get()
    assert outcome is not None
    run, is_outermost = partial(stock, model, *args, **kwargs), current_swap() is None
    is_decoder = isinstance(model, GenerationMixin) or (isinstance(model, PreTrainedModel) and is_described_body(model))
    if is_decoder and model not in outcome.refused:
        try:
            on_decoder = prepare_forward(model, args, kwargs)
        except Unsupported as unsupported:
            outcome.refused[model] = str(unsupported)
        else:
            outcome.note("decoder", scope)
            return unswapped(on_decoder)
    reason = outcome.refused.get(model) or f"{type(model).__name__} is not a built-in architecture"
    if (weight := next(model.parameters(), None)) is None and isinstance(model, PreTrainedModel):
        return run()
    if (obstacle := _obstacle(scope, weight, reason)) is not None:
        return on_stock(scope, obstacle, run, may_raise=is_decoder)
    if not outcome.ways or (is_decoder and getattr(model, "base_model", None) is model):
        outcome.reasons.setdefault(_cause(reason), f"it ran its own code on graphswitch's kernels, because {reason}")
    outcome.note("swapped", scope)
    work = partial(_own_code, scope, outcome, stock, model, _by_name(model, args, kwargs), run)
    return scope.observer.own_code(model, args, kwargs, work) if is_outermost and scope.observer else work()


def call_method(scope: Scope, model: nn.Module, run: Callable[[], T], is_counted: bool = True) -> T:
    """For a method that calls parts of a model which no stand-in sees. It may switch gradients off for itself."""

    def method() -> T:
        if (reason := incompatibility("swap")) is not None:
            scope.fall_back(reason)
            return run()
        if is_counted and (outcome := _outcome.get()) is not None:
            outcome.note("swapped", scope)
        return _swapped(scope, model, run, afresh=True)

    return as_one_call(scope, run if scope.invariant else method, is_counted)


def _obstacle(scope: Scope, weight: Tensor | None, reason: str) -> str | None:
    """Why the model cannot even run its own code on our ops, or None if it can."""
    try:
        check_transformers()
        check_plain_run()
        if weight is not None and weight.is_floating_point():
            check_kernels_exist(weight.dtype, weight.device)
    except Unsupported as unsupported:
        return str(unsupported)
    return f"invariant=True needs the built-in decoder, and {reason}" if scope.invariant else incompatibility("swap")


def _own_code(
    scope: Scope, outcome: _Outcome, stock: Method, model: Any, arguments: dict[str, Any], run: Callable[[], Any]
) -> Any:
    cache, is_outermost = continued_cache(arguments), current_swap() is None
    rows = 0 if cache is None else decoding_rows(arguments)
    if scope.quantize_cache and cache is not None and not is_paged(cache):
        scope.fall_back("quantize_cache needs the built-in decoder, so the cache is not quantised")

    def traced_or_not() -> Any:
        if rows and cache is not None and scope.traits.captures and not is_paged(cache):
            try:
                result = run_traced(model, partial(_plainly, stock), arguments, cache, rows, scope)
            except NotStatic as problem:
                said = f"{type(model).__name__} is not traced, because {problem}"
                outcome.reasons.setdefault(f"traced {_cause(str(problem))}", said)
                outcome.is_untraced = True
            else:
                outcome.note("traced", scope)
                return result
        # The threads stand by, and fetch the next weights while Python runs. torch's own ops then have only one.
        is_light = 0 < rows <= _MAX_TEAM_ROWS and not any(getattr(cache, "is_linear", ()))
        is_direct = scope.traits.runs_op_by_op and scope.audit is None
        return with_team(run) if is_light and is_direct and is_outermost and model.device.type == "cpu" else run()

    return _swapped(scope, model, traced_or_not, afresh=cache is None)


def _swapped(scope: Scope, model: nn.Module, run: Callable[[], T], afresh: bool) -> T:
    """Our ops take the place of torch's, unless they already do. `afresh` checks the bytes of quantised weights."""
    limits, outer, rounding = limits_in(scope), current_swap(), rounding_of(scope.quantize)
    if outer is not None and outer.limits is limits and (outer.rounded and outer.rounded.kind) == rounding:
        return run()
    kept: WeakKeyDictionary[nn.Module, RoundedWeights | None] = scope.kept.setdefault(__name__, WeakKeyDictionary())
    if model not in kept:
        tune_for(model.parameters())
    if afresh or model not in kept:
        kept[model] = None if rounding is None else RoundedWeights(model, rounding)
    return with_swap(swap_for(model, scope, kept[model]), run)


def _cause(reason: str) -> str:
    """The reason without its first word. That may be a module's name, which differs between a model and its body."""
    return reason.partition(" ")[2]


def _plainly(stock: Method, model: Any, arguments: dict[str, Any]) -> Any:
    return as_own_code(partial(stock, model, **arguments))


def _by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name. It is empty if the model is not transformers', or they do not fit its `forward`."""
    if not issubclass(kind := model.__class__, PreTrainedModel):
        return {}
    names = parameters_of(kind)[: len(args)]
    fits = len(names) == len(args) and not kwargs.keys() & set(names)
    return dict(zip(names, args, strict=False)) | kwargs if fits else {}


def _with_value(variable: ContextVar[Any], value: Any, run: Callable[[], T]) -> T:
    """The variable is set inside the `try`, so that Ctrl-C cannot leave it set."""
    before = variable.get()
    try:
        variable.set(value)
        return run()
    finally:
        variable.set(before)

"""The one place that picks a way to run: the first of decoder, traced, swapped and stock that gives the answer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from graphswitch.eager.cpu import tune_for, with_team
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.models.inspection.provenance import is_library_code
from graphswitch.models.inspection.reading import check_kernels_exist, check_transformers
from graphswitch.models.internals import GenerationMixin, PreTrainedModel
from graphswitch.models.protocol import Model
from graphswitch.models.quantised.quantising import rounding_of
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import Quantisation, Scope
from graphswitch.ops.runtime.torch_internals import incompatibility

from .calls import as_one_call, as_running, current_outcome, on_stock
from .decoder.body import is_described_body
from .decoder.call import Call
from .decoder.checks import check_plain_run
from .decoder.forward import named_arguments, prepare_forward
from .decoder.generate import generate_rows
from .decoder.paged_cache import is_paged
from .swapped.dispatch import as_own_code, current_swap, is_own_code, unswapped, with_swap
from .swapped.engine_model import OwnCodeModel
from .swapped.heavy_ops import swap_for
from .swapped.limits import limits_in
from .swapped.quantised_weights import QuantisedCopies
from .traced.step import continued_cache, decoding_rows
from .traced.steps import run_traced

T = TypeVar("T")
Method = Callable[..., Any]

_MAX_TEAM_ROWS = 8


class ModelCall(NamedTuple):
    """A call of one of transformers' methods. `stock` takes the model and the arguments, and runs its own code."""

    stock: Method
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.stock(self.model, *self.args, **self.kwargs)


def call_decoding_loop(scope: Scope, read: Callable[..., Call], call: ModelCall) -> Any:
    """Our loop runs if `read` accepts the arguments. Otherwise transformers' does, and each model call picks a way."""
    if not is_library_code(call.stock):
        return as_one_call(scope, call.run)
    try:
        accepted = read(call.model, *call.args, **call.kwargs)
    except Unsupported:
        accepted = None
    if accepted is None:
        return as_one_call(scope, call.run)
    scope.count("accelerated")
    scope.count_way("decoder")
    return unswapped(partial(generate_rows, accepted, scope, partial(as_one_call, scope, is_counted=False)))


def call_model(scope: Scope, call: ModelCall) -> Any:
    if is_own_code():
        return call.run()
    return as_one_call(scope, partial(as_running, call.model, partial(_call_model, scope, call)))


def call_method(scope: Scope, model: nn.Module, run: Callable[[], T], is_counted: bool = True) -> T:
    """For a method that calls parts of a model which no stand-in sees. It may switch gradients off for itself."""

    def method() -> T:
        if (reason := incompatibility("swap")) is not None:
            scope.fall_back(reason)
            return run()
        if is_counted:
            current_outcome().note_way("swapped", scope)
        return _swapped(scope, model, run, afresh=True)

    return as_one_call(scope, run if scope.invariant else method, is_counted)


def model_for_engine(
    on_decoder: Callable[[], Model], module: Callable[[], nn.Module], quantisation: Quantisation, is_borrowed: bool
) -> Model:
    """The model on the decoder, or else the module's own code. Raises Unsupported, since there is no stock."""
    try:
        return on_decoder()
    except Unsupported as unsupported:
        refusal = str(unsupported)
    if quantisation.cache is not None:
        raise Unsupported(_needs_the_decoder("quantize_cache", refusal))
    return OwnCodeModel(module(), refusal, rounding_of(quantisation.weights), is_borrowed)


def way_in_engine(model: Model, is_invariant: bool) -> tuple[str, list[str]]:
    """The way that the model's requests run, and why not a faster one. Raises ValueError if they cannot run."""
    if not isinstance(model, OwnCodeModel):
        return "decoder", []
    if is_invariant:
        raise ValueError(_needs_the_decoder("invariant=True", model.refusal))
    return "swapped", [_ran_own_code(model.refusal)]


def _call_model(scope: Scope, call: ModelCall) -> Any:
    model, outcome = call.model, current_outcome()
    is_decoder = isinstance(model, GenerationMixin) or (isinstance(model, PreTrainedModel) and is_described_body(model))
    if is_decoder and model not in outcome.refusals:
        try:
            on_decoder = prepare_forward(model, call.args, call.kwargs)
        except Unsupported as unsupported:
            outcome.refusals[model] = str(unsupported)
        else:
            outcome.note_way("decoder", scope)
            return unswapped(on_decoder)

    refusal = outcome.refusals.get(model) or f"{type(model).__name__} is not a built-in architecture"
    weight = next(model.parameters(), None)
    if weight is None and isinstance(model, PreTrainedModel):
        return call.run()
    if (obstacle := _obstacle(scope, weight, refusal)) is not None:
        return on_stock(scope, obstacle, call.run, may_raise=is_decoder)

    is_body = is_decoder and getattr(model, "base_model", None) is model
    if not outcome.ways or is_body:  # of the models inside another, only a body could have run on the decoder
        outcome.note_missed("decoder", refusal, _ran_own_code(refusal))
    outcome.note_way("swapped", scope)
    run = partial(_own_code, scope, call)
    if scope.observer is not None and current_swap() is None:
        return scope.observer.own_code(model, call.args, call.kwargs, run)
    return run()


def _obstacle(scope: Scope, weight: Tensor | None, refusal: str) -> str | None:
    """Why the model cannot even run its own code on our ops, or None if it can."""
    try:
        check_transformers()
        check_plain_run()
        if weight is not None and weight.is_floating_point():
            check_kernels_exist(weight.dtype, weight.device)
    except Unsupported as unsupported:
        return str(unsupported)
    return _needs_the_decoder("invariant=True", refusal) if scope.invariant else incompatibility("swap")


def _own_code(scope: Scope, call: ModelCall) -> Any:
    """Traced if the mode captures and the call decodes a token, and otherwise swapped."""
    model, is_outermost = call.model, current_swap() is None
    arguments: dict[str, Any] = {}
    if isinstance(model, PreTrainedModel):
        arguments = named_arguments(model, call.args, call.kwargs) or {}
    cache = continued_cache(arguments)
    rows = 0 if cache is None else decoding_rows(arguments)
    has_own_cache = cache is not None and not is_paged(cache)
    if scope.quantize_cache and has_own_cache:
        scope.fall_back("quantize_cache needs the built-in decoder, so the cache is not quantised")

    def untraced(module: Any, given: dict[str, Any]) -> Any:
        return as_own_code(partial(call.stock, module, **given))

    def run() -> Any:
        if cache is not None and has_own_cache and rows and scope.traits.captures:
            try:
                result = run_traced(model, untraced, arguments, cache, rows, scope)
            except NotStatic as problem:
                reason = f"{type(model).__name__} is not traced, because {problem}"
                current_outcome().note_missed("traced", str(problem), reason)
            else:
                current_outcome().note_way("traced", scope)
                return result
        # The threads stand by, and fetch the next weights while Python runs. torch's own ops then have only one.
        is_light = 0 < rows <= _MAX_TEAM_ROWS and not any(getattr(cache, "is_linear", ()))
        is_direct = scope.traits.runs_op_by_op and scope.audit is None
        if is_light and is_direct and is_outermost and model.device.type == "cpu":
            return with_team(call.run)
        return call.run()

    return _swapped(scope, model, run, afresh=cache is None)


def _swapped(scope: Scope, model: nn.Module, run: Callable[[], T], afresh: bool) -> T:
    """Our ops take the place of torch's, unless they already do. `afresh` checks the bytes of quantised weights."""
    outer, kind = current_swap(), rounding_of(scope.quantize)
    if outer is not None and outer.limits is limits_in(scope) and (outer.copies and outer.copies.kind) == kind:
        return run()
    copies: WeakKeyDictionary[nn.Module, QuantisedCopies | None] = scope.kept.setdefault(__name__, WeakKeyDictionary())
    if model not in copies:
        tune_for(model.parameters())
    if afresh or model not in copies:
        copies[model] = None if kind is None else QuantisedCopies(model, kind)
    return with_swap(swap_for(model, scope, copies[model]), run)


def _ran_own_code(refusal: str) -> str:
    return f"it ran its own code on graphswitch's kernels, because {refusal}"


def _needs_the_decoder(option: str, refusal: str) -> str:
    return f"{option} needs the built-in decoder, and {refusal}"

"""The one place that picks a way to run: the first of built-in, traced, swapped and stock that gives the answer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from graphswitch.eager.cpu import tune_for, with_team
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.models.encoders.families import family_of
from graphswitch.models.inspection.provenance import is_library_code
from graphswitch.models.inspection.reading import check_kernels_exist, check_transformers
from graphswitch.models.internals import GenerationMixin
from graphswitch.models.protocol import Model
from graphswitch.models.quantised.quantising import rounding_of
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import Quantisation, Scope
from graphswitch.ops.runtime.torch_internals import incompatibility, is_compiling_here

from .arguments import named_arguments
from .calls import as_holder, as_one_call, as_running, current_holder, current_outcome, on_stock, running_model
from .decoder.body import is_described_body
from .decoder.call import Call
from .decoder.checks import check_plain_run
from .decoder.forward import prepare_forward
from .decoder.generate import generate_rows
from .decoder.paged_cache import is_paged
from .encoder.call import prepare_encoding
from .encoder.readers import has_encoder_body, seen_by
from .modules import Kind, is_plain_head, kind_of, switches_gradients_off
from .swapped.beams import with_beams
from .swapped.dispatch import as_own_code, current_swap, is_own_code, unswapped, with_swap
from .swapped.engine_model import OwnCodeModel
from .swapped.heavy_ops import swap_for
from .swapped.limits import INVARIANT, Limits, limits_in
from .swapped.processors import with_quick_bans
from .swapped.quantised_weights import QuantisedCopies
from .traced.modules import forget_problems, run_module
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
        return as_one_call(scope, _with_quick_bans(call).run)
    scope.count("accelerated")
    scope.count_way("decoder")
    return unswapped(partial(generate_rows, accepted, scope, partial(as_one_call, scope, is_counted=False)))


def call_beam_search(scope: Scope, call: ModelCall) -> Any:
    """transformers' own loop runs, and each of its model calls picks its way."""
    config = call.kwargs.get("generation_config")
    if config is None or not is_library_code(call.stock):
        return as_one_call(scope, call.run)
    search = partial(with_beams, config.num_beams, call.kwargs.get("encoder_outputs"), _with_quick_bans(call).run)
    return as_one_call(scope, search)


def call_model(scope: Scope, call: ModelCall) -> Any:
    if is_own_code():
        return call.run()
    caller = current_holder() if running_model() is None else running_model()
    return as_one_call(scope, partial(as_running, call.model, partial(_call_model, scope, call, caller)))


def call_module(scope: Scope, call: ModelCall) -> Any:
    """For any other module, unless it is called within one that has found its way."""
    module = call.model
    if is_own_code() or is_compiling_here():
        return call.run()
    kind = kind_of(module, scope)
    if kind.holds_model and not kind.has_work:
        return as_holder(module, call.run)
    if not kind.has_work or (current_holder() is not None and not kind.has_weights):
        return call.run()
    if not torch.is_grad_enabled():
        return as_one_call(scope, partial(as_running, module, partial(_call_module, scope, call, kind)))
    if switches_gradients_off(module):
        with torch.no_grad():
            return call_module(scope, call)
    scope.note_not_switched(f"{type(module).__name__} was called with gradients enabled; call it under torch.no_grad()")
    return call.run()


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


def _with_quick_bans(call: ModelCall) -> ModelCall:
    """Assisted decoding is left out, since it picks its assistant's processors by their classes."""
    if "logits_processor" not in call.kwargs or call.stock.__name__ == "_assisted_decoding":
        return call
    return call._replace(kwargs=call.kwargs | {"logits_processor": with_quick_bans(call.kwargs["logits_processor"])})


def _call_model(scope: Scope, call: ModelCall, caller: object) -> Any:
    model, outcome = call.model, current_outcome()
    if (family := family_of(model)) is not None:
        try:
            on_encoder = prepare_encoding(family(model), call.args, call.kwargs, seen_by(caller, model), scope)
        except Unsupported as unsupported:
            outcome.refusals[model] = str(unsupported)
        else:
            outcome.note_way("encoder", scope)
            run = partial(unswapped, on_encoder)
            return _observed(scope, call, run) if current_swap() is None else run()

    is_decoder = isinstance(model, GenerationMixin) or is_described_body(model)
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
    if weight is None:
        return call.run()
    is_head = weight.is_cpu and has_encoder_body(model)
    if (obstacle := _obstacle(scope, weight, None if is_head else refusal)) is not None:
        return on_stock(scope, obstacle, call.run, may_raise=is_decoder or not torch.is_grad_enabled())

    is_body = family is not None or (is_decoder and getattr(model, "base_model", None) is model)
    if is_body or not (outcome.ways or is_head):  # of the models inside another, only a body could have been built in
        outcome.note_missed("decoder", refusal, _ran_own_code(refusal))
    outcome.note_way("swapped", scope)
    run = partial(_own_code, scope, call, INVARIANT if is_head else None)
    return _observed(scope, call, run) if current_swap() is None else run()


def _call_module(scope: Scope, call: ModelCall, kind: Kind) -> Any:
    module, outcome, holder = call.model, current_outcome(), current_holder()
    name, weight = type(module).__name__, next(module.parameters(), None)
    is_head = kind.holds_encoder or (isinstance(holder, nn.Module) and kind_of(holder, scope).holds_encoder)
    is_head = is_head and (weight is None or weight.is_cpu)
    refusal = None if is_head and is_plain_head(module) else f"{name} is not a built-in architecture"
    if (obstacle := _obstacle(scope, weight, refusal)) is not None:
        if not kind.holds_model:
            return on_stock(scope, obstacle, call.run)
        scope.fall_back(obstacle)  # for its own code alone, since the model inside may still find a way
        return call.run()
    outcome.note_way("swapped", scope)

    def run() -> Any:
        if not scope.traits.captures:
            return call.run()
        try:
            if kind.why_not_traced is not None:
                raise NotStatic(kind.why_not_traced)
            result, problem = run_module(module, call.args, call.kwargs, scope)
        except NotStatic as refusal:
            outcome.note_missed("traced", str(refusal), f"{name} is not traced, because {refusal}")
        else:
            if problem is None:
                outcome.note_way("traced", scope)
            else:
                outcome.note_missed("traced", problem, f"a call of {name} was not captured, because {problem}")
            return result
        try:
            return call.run()
        except Exception:
            forget_problems(module, scope)  # the arguments were at fault, and this is the error that says how
            raise

    limits = INVARIANT if is_head else None
    return _observed(scope, call, partial(_swapped, scope, module, run, afresh=None, limits=limits))


def _observed(scope: Scope, call: ModelCall, run: Callable[[], Any]) -> Any:
    return run() if scope.observer is None else scope.observer.own_code(call.model, call.args, call.kwargs, run)


def _obstacle(scope: Scope, weight: Tensor | None, refusal: str | None) -> str | None:
    """Why the model cannot even run its own code on our ops, or None if it can. An encoder's head has no `refusal`."""
    try:
        check_transformers()
        check_plain_run()
        if weight is not None and weight.is_floating_point():
            check_kernels_exist(weight.dtype, weight.device)
    except Unsupported as unsupported:
        return str(unsupported)
    return _needs_the_decoder("invariant=True", refusal) if scope.invariant and refusal else incompatibility("swap")


def _own_code(scope: Scope, call: ModelCall, limits: Limits | None) -> Any:
    """Traced if the mode captures and the call decodes a token, and otherwise swapped."""
    model, is_outermost = call.model, current_swap() is None
    arguments = named_arguments(model, call.args, call.kwargs) or {}
    cache = continued_cache(arguments)
    rows = 0 if cache is None else decoding_rows(arguments)
    has_own_cache = cache is not None and not is_paged(cache)
    if scope.quantize_cache and has_own_cache:
        scope.fall_back("quantize_cache needs the built-in decoder, so the cache is not quantised")

    def untraced(module: Any, given: dict[str, Any]) -> Any:
        return as_own_code(partial(call.stock, module, **given))

    def run() -> Any:
        is_direct = scope.traits.runs_op_by_op and scope.audit is None and is_outermost and model.device.type == "cpu"
        may_trace = scope.traits.captures or (scope.traits.adapts and is_direct)
        if cache is not None and has_own_cache and rows and may_trace:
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
        if is_light and is_direct:
            return with_team(call.run)
        return call.run()

    return _swapped(scope, model, run, afresh=cache is None, limits=limits)


def _swapped(
    scope: Scope, model: nn.Module, run: Callable[[], T], afresh: bool | None, limits: Limits | None = None
) -> T:
    """Our ops take the place of torch's, unless they already do.

    `afresh` checks the bytes of quantised weights. With None, that is done if a quick check finds a change.
    """
    outer, kind, limits = current_swap(), rounding_of(scope.quantize), limits or limits_in(scope)
    if outer is not None and outer.limits is limits and (outer.copies and outer.copies.kind) == kind:
        return run()
    copies: WeakKeyDictionary[nn.Module, QuantisedCopies | None] = scope.kept.setdefault(__name__, WeakKeyDictionary())
    if model not in copies:
        tune_for(model.parameters())
    elif afresh is None and (known := copies[model]) is not None:
        afresh = not known.is_current(model)
    if afresh or model not in copies:
        copies[model] = None if kind is None else QuantisedCopies(model, kind)
    return with_swap(swap_for(model, scope, copies[model], limits), run)


def _ran_own_code(refusal: str) -> str:
    return f"it ran its own code on graphswitch's kernels, because {refusal}"


def _needs_the_decoder(option: str, refusal: str) -> str:
    return f"{option} needs the built-in decoder, and {refusal}"

"""The stand-ins for transformers' methods and for a module's call. Each is transparent to a caller with no scope.

`generate` itself does all of its usual preparation and checking. The work is taken over one level down, at
`_sample`, which receives the prepared processors, criteria and streamer.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any

import torch
from torch import nn

from graphswitch.models.inspection.provenance import is_library_code
from graphswitch.models.internals import (
    EncoderDecoderCache,
    GenerationMixin,
    PreTrainedModel,
    import_utils,
    incompatibility,
    reason_for,
)
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.torch_internals import compiled_module_class

from . import swaps
from .calls import as_one_call, current_outcome, on_stock, running_model, switching_scope
from .decoder.assisted import prepare_assisted
from .decoder.call import SKIPPED_METHODS, Call, prepare
from .stand_ins import Place, StandIns
from .swapped.beams import current_beams
from .threads import Continue, ScopeCarrier, noting_the_scope, starting_scope
from .traced.recorded import is_tracing
from .ways import ModelCall, call_beam_search, call_decoding_loop, call_method, call_model, call_module

Method = Callable[..., Any]

_ANOTHER_THREAD = (
    "a thread that was started in the scope is not in it; decorate its target with @gs.inference, or use gs.enable()"
)
_LOOP_METHODS = "_sample", "_beam_search", "_assisted_decoding", *SKIPPED_METHODS
_LOOP_ATTRIBUTES = "_pad_token_tensor", "_is_user_defined"  # `generate` sets them on the config and on the cache
_COMPILES_ITSELF = "generate compiles the model for its static cache; leave cache_implementation unset"


class Patches:
    """They are installed when the first scope opens, and removed when the last one closes."""

    def __init__(self, continued: Continue) -> None:
        self._makers: dict[Place, Callable[[Method], Method]] = {
            (GenerationMixin, "generate"): lambda stock: stock,  # it needs only its `ScopeCarrier`
            (GenerationMixin, "_sample"): partial(_decoding_loop, prepare),
            (GenerationMixin, "_beam_search"): _beam_search,
            (GenerationMixin, "_assisted_decoding"): partial(_decoding_loop, prepare_assisted),
            (GenerationMixin, "generate_batch"): partial(_on_stock, "generate_batch is not supported; use generate"),
            (GenerationMixin, "_prepare_encoder_decoder_kwargs_for_generation"): _encoding,
            (GenerationMixin, "_prepare_text_encoder_decoder_kwargs_for_generation"): _encoding,
            (GenerationMixin, "_prepare_multimodal_encoder_kwargs_for_generation"): _encoding_images,
            (PreTrainedModel, "get_compiled_call"): partial(_on_stock, _COMPILES_ITSELF),
            (PreTrainedModel, "__call__"): _direct_call,
            (PreTrainedModel, "__init__"): self._covering_its_class,
            (import_utils, "is_cuda_stream_capturing"): _or_tracing,
            (compiled_module_class(), "__call__"): _compiled_call,
            (nn.Module, "__call__"): _module_call,  # after its subclasses, whose stand-ins are to call torch's own
            (EncoderDecoderCache, "reorder_cache"): _reordering,
            (threading.Thread, "start"): noting_the_scope,
        }
        self._continued, self._stand_ins = continued, StandIns(self._stand_in)
        self._is_installed = False
        self._incompatibility: str | None = None

    def install(self) -> None:
        places = [place for place in self._makers if hasattr(*place)]  # which differ between transformers' versions
        if not self._is_installed:
            self._incompatibility = incompatibility() or _change_in_the_loop()
            places += _forwards(_model_classes())
        self._stand_ins.install(places)
        self._is_installed = True

    def remove(self) -> None:
        self._is_installed = False
        self._stand_ins.remove()

    def _stand_in(self, owner: Any, name: str) -> object:
        make = self._makers.get((owner, name), _forward)
        if owner is GenerationMixin and self._incompatibility is not None:
            make = partial(_on_stock, self._incompatibility)
        ours = make(getattr(owner, name))
        return ScopeCarrier(self._continued, ours) if name == "generate" else ours

    def _covering_its_class(self, stock: Method) -> Method:
        """A model's class may be imported after the scope has opened."""

        @wraps(stock)
        def init(model: Any, *args: Any, **kwargs: Any) -> None:
            with swaps.lock:
                if self._is_installed:
                    self._stand_ins.install(_forwards(type(model).__mro__))
            stock(model, *args, **kwargs)

        return init


def _change_in_the_loop() -> str | None:
    """Our loop stands in for private methods. If those have changed, we do not know what `generate` now does."""
    changed = [name for name in _LOOP_METHODS if not hasattr(GenerationMixin, name)]
    sample = None if changed else GenerationMixin._sample
    if sample and is_library_code(sample) and _arguments_of(sample) != _arguments_of(prepare):
        changed.append("_sample")
    changed += _unused_loop_attributes()
    return reason_for(changed[0]) if changed else None


@cache
def _arguments_of(method: Method) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


@cache
def _unused_loop_attributes() -> list[str]:
    """No object has them before a call, so they are looked for in the source."""
    source = inspect.getsource(sys.modules[GenerationMixin.__module__])
    return [name for name in _LOOP_ATTRIBUTES if name not in source]


def _model_classes() -> list[type]:
    classes: list[type] = [PreTrainedModel]
    for kind in classes:
        classes += kind.__subclasses__()
    return classes


def _forwards(classes: Iterable[type]) -> list[Place]:
    own = (kind for kind in classes if isinstance(vars(kind).get("forward"), FunctionType))
    return [(kind, "forward") for kind in own if kind is not nn.Module]


def _compiled_call(stock: Method) -> Method:
    """`torch.compile(model)` runs what it has traced, and never comes to our stand-ins."""

    def call(compiled: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (scope := switching_scope()) is None:
            return stock(compiled, *args, **kwargs)
        if torch.is_grad_enabled() and not any(isinstance(module, GenerationMixin) for module in compiled.modules()):
            return stock(compiled, *args, **kwargs)
        reason = "the model is wrapped by torch.compile; use the plain model, and the mode 'graph' to compile it"
        return on_stock(scope, reason, partial(stock, compiled, *args, **kwargs))

    return call


def _decoding_loop(read: Callable[..., Call], stock: Method) -> Method:
    """For one of transformers' decoding methods, whose arguments `read` takes."""

    @wraps(stock)
    def sample(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (scope := switching_scope()) is None:
            return stock(model, *args, **kwargs)
        return call_decoding_loop(scope, read, ModelCall(stock, model, args, kwargs))

    return sample


def _in_a_scope(how: Callable[[Scope, Any, Callable[[], Any]], Any], stock: Method) -> Method:
    """`how` is given the scope, the model, and the call of the stock method."""

    @wraps(stock)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(stock, model, *args, **kwargs)
        return run() if (scope := switching_scope()) is None else how(scope, model, run)

    return method


def _on_stock(reason: str, stock: Method) -> Method:
    return _in_a_scope(lambda scope, _, run: on_stock(scope, reason, run), stock)


def _beam_search(stock: Method) -> Method:
    @wraps(stock)
    def search(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = ModelCall(stock, model, args, kwargs)
        return call.run() if (scope := switching_scope()) is None else call_beam_search(scope, call)

    return search


def _reordering(stock: Method) -> Method:
    @wraps(stock)
    def reorder_cache(cache: Any, beam_idx: Any) -> None:
        if (beams := current_beams()) is not None and switching_scope() is not None:
            # A capture's buffers can be reordered where they lie, if no caller has had a chance to hold them.
            in_place = "traced" in current_outcome().ways and not getattr(cache, "_is_user_defined", False)
            if beams.reorder(cache, beam_idx, in_place):
                return
        stock(cache, beam_idx)

    return reorder_cache


def _encoding(stock: Method) -> Method:
    """An encoder's call is a part of `generate`, and is not counted on its own."""
    return _in_a_scope(lambda scope, _, run: as_one_call(scope, run, is_counted=False), stock)


def _encoding_images(stock: Method) -> Method:
    return _in_a_scope(partial(call_method, is_counted=False), stock)


def _or_tracing(stock: Method) -> Method:
    """While it believes that it is being captured, transformers reads no mask on the host."""

    @wraps(stock)
    def is_capturing(*args: Any, **kwargs: Any) -> Any:
        return not torch.compiler.is_dynamo_compiling() and (is_tracing.get() or stock(*args, **kwargs))

    return is_capturing


def _direct_call(stock: Method) -> Method:
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return stock(model, *args, **kwargs)
        if (scope := switching_scope()) is not None:
            return call_model(scope, ModelCall(stock, model, args, kwargs))
        if (starter := starting_scope()) is not None:
            starter.fall_back(_ANOTHER_THREAD, may_raise=isinstance(model, GenerationMixin))
        return stock(model, *args, **kwargs)

    call.stands_for = stock  # type: ignore[attr-defined]
    return call


def _module_call(stock: Method) -> Method:
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or running_model() is not None:
            return stock(module, *args, **kwargs)
        if (scope := switching_scope()) is not None:
            return call_module(scope, ModelCall(stock, module, args, kwargs))
        if not torch.is_grad_enabled() and (starter := starting_scope()) is not None:
            starter.fall_back(_ANOTHER_THREAD, may_raise=False)
        return stock(module, *args, **kwargs)

    call.stands_for = stock  # type: ignore[attr-defined]
    return call


def _forward(stock: Method) -> Method:
    """For callers that use `model.forward(...)` directly, as sentence-transformers and PEFT do."""

    @wraps(stock)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or running_model() is model or type(model).forward is not forward:
            return stock(model, *args, **kwargs)
        scope = switching_scope() if isinstance(model, PreTrainedModel) else None
        if scope is None:
            return stock(model, *args, **kwargs)
        return call_model(scope, ModelCall(stock, model, args, kwargs))

    forward.stands_for = stock  # type: ignore[attr-defined]
    return forward

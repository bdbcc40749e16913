"""The stand-ins for transformers' methods. Each is transparent to a caller that has no scope.

`generate` itself does all of its usual preparation and checking. The work is taken over one level down, at
`_sample`, which receives the prepared processors, criteria and streamer.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
from torch._dynamo import OptimizedModule
from transformers import GenerationMixin, PreTrainedModel

from graphswitch.adapter.assisted import prepare_assisted
from graphswitch.adapter.call import Call, NeedsStockLoop, prepare
from graphswitch.adapter.forward import is_supported_body, prepare_forward
from graphswitch.adapter.generate import generate_rows
from graphswitch.models.provenance import is_library_code
from graphswitch.models.reading import Unsupported
from graphswitch.ops.scope import Scope, active_scope, own_scope

from .stand_ins import Place, StandIns

T = TypeVar("T")
Method = Callable[..., Any]
Continue = Callable[[Scope], AbstractContextManager[object]]

_reported = ContextVar("graphswitch_reported", default=False)  # inside a fallback that has been reported
_uncounted: ContextVar[list[bool] | None] = ContextVar("graphswitch_uncounted", default=None)
"""Set inside one of transformers' own loops. Its first model call empties the list, so the loop counts once."""
_started_in: WeakKeyDictionary[threading.Thread, ref[Scope]] = WeakKeyDictionary()
_ANOTHER_THREAD = (
    "a thread that was started in the scope is not in it; decorate its target with @gs.inference, or use gs.enable()"
)


class Patches:
    """`continued` opens, in the calling thread, a scope that carries on another thread's."""

    def __init__(self, continued: Continue) -> None:
        self._makers: dict[Place, Callable[[Method], object]] = {
            (GenerationMixin, "generate"): partial(_ScopeCarrier, continued),
            (GenerationMixin, "_sample"): partial(_accelerated, prepare),
            (GenerationMixin, "_beam_search"): _around_our_model,
            (GenerationMixin, "_assisted_decoding"): partial(_accelerated, prepare_assisted),
            (GenerationMixin, "generate_batch"): partial(_on_stock, "generate_batch is not supported; use generate"),
            (PreTrainedModel, "__call__"): _direct_call,
            (OptimizedModule, "__call__"): _compiled_call,
            (threading.Thread, "start"): _noting_the_starter,
        }
        self._stand_ins = StandIns(lambda owner, name: self._makers[owner, name](getattr(owner, name)))

    def install(self) -> None:
        self._stand_ins.install(self._makers)

    def remove(self) -> None:
        self._stand_ins.remove()


class _ScopeCarrier:
    """Notes the scope when `model.generate` is looked up, so that `Thread(target=model.generate)` runs in it."""

    def __init__(self, continued: Continue, stock: Method) -> None:
        self._continued, self._stock = continued, stock

    def __get__(self, model: object, owner: type | None = None) -> Method:
        if model is None:
            return self._stock
        if (origin := own_scope()) is None:
            return MethodType(self._stock, model)
        return MethodType(_CarriedGenerate(self._stock, partial(self._continued, origin)), model)


class _CarriedGenerate:
    """`generate` as it was looked up inside a scope. A thread that has no scope of its own continues that one."""

    def __init__(self, stock: Method, continued: Callable[[], AbstractContextManager[object]]) -> None:
        update_wrapper(self, stock)
        self._stock, self._continued, self._thread = stock, continued, threading.current_thread()

    @property
    def __call__(self) -> Method:
        """A property leaves no frame of ours on the stack, so transformers' warnings name the caller's own line."""
        is_at_home = own_scope() is not None or threading.current_thread() is self._thread
        return self._stock if is_at_home else self._in_the_carried_scope

    def _in_the_carried_scope(self, *args: Any, **kwargs: Any) -> Any:
        with self._continued():
            return self._stock(*args, **kwargs)


def _switching_scope() -> Scope | None:
    """The scope in which to take over a call, or None if it is to run on stock without a word."""
    scope = active_scope()
    return None if scope is None or scope.mode == "stock" or _reported.get() else scope


def _starter() -> Scope | None:
    """The scope in which this thread was started, while that is open and the thread has none of its own."""
    scope = noted() if (noted := _started_in.get(threading.current_thread())) else None
    return scope if scope and scope.is_open and scope.mode != "stock" and active_scope() is None else None


def _noting_the_starter(stock: Method) -> Method:
    @wraps(stock)
    def start(thread: threading.Thread) -> Any:
        if (scope := own_scope() or _starter()) is not None:
            _started_in[thread] = ref(scope)
        return stock(thread)

    return start


def _compiled_call(stock: Method) -> Method:
    """`torch.compile(model)` runs what it has traced, and never comes to our stand-ins."""

    def call(compiled: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_dynamo_compiling()
            or (scope := _switching_scope()) is None
            or not any(isinstance(module, GenerationMixin) for module in compiled.modules())
        ):
            return stock(compiled, *args, **kwargs)
        reason = "the model is wrapped by torch.compile; use the plain model, and the mode 'graph' to compile it"
        return _fall_back(scope, reason, partial(stock, compiled, *args, **kwargs))

    return call


def _fall_back(scope: Scope, reason: str, run: Callable[[], Any]) -> Any:
    scope.fall_back(reason)
    return _with_value(_reported, True, run)


def _with_value(variable: ContextVar[T], value: T, run: Callable[[], Any]) -> Any:
    """It is set inside the `try`, where Ctrl-C cannot leave it so."""
    before = variable.get()
    try:
        variable.set(value)
        return run()
    finally:
        variable.set(before)


def _accelerated(read: Callable[..., Call], stock: Method) -> Method:
    """Our loop runs in place of one of transformers' decoding methods, if `read` accepts its arguments."""

    @wraps(stock)
    def sample(model: Any, *args: Any, **kwargs: Any) -> Any:
        run_stock = partial(stock, model, *args, **kwargs)
        if (scope := _switching_scope()) is None:
            return run_stock()
        try:
            if not is_library_code(stock):
                raise Unsupported(f"GenerationMixin's decoding method {stock.__name__} has been patched by other code")
            call = read(model, *args, **kwargs)
        except Unsupported as unsupported:
            reason = None if isinstance(unsupported, NeedsStockLoop) else str(unsupported)
        else:
            scope.count("accelerated")
            return generate_rows(call, scope)
        return _around_our_model(run_stock)() if reason is None else _fall_back(scope, reason, run_stock)

    return sample


def _on_stock(reason: str, stock: Method) -> Method:
    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        run_stock = partial(stock, *args, **kwargs)
        return run_stock() if (scope := _switching_scope()) is None else _fall_back(scope, reason, run_stock)

    return method


def _around_our_model(stock: Method) -> Method:
    """transformers' loop runs, and each call that it makes of the model is ours. Together they count as one."""

    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return _with_value(_uncounted, [True], partial(stock, *args, **kwargs))

    return method


def _direct_call(stock: Method) -> Method:
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return stock(model, *args, **kwargs)
        if (scope := _switching_scope()) is None:
            if isinstance(model, GenerationMixin) and (starter := _starter()) is not None:
                starter.fall_back(_ANOTHER_THREAD)
            return stock(model, *args, **kwargs)
        if isinstance(model, GenerationMixin):
            try:
                run = prepare_forward(model, args, kwargs)
            except Unsupported as unsupported:
                reason = str(unsupported)
            else:
                if (uncounted := _uncounted.get()) is None or (uncounted and uncounted.pop()):
                    scope.count("accelerated")
                return run()
        elif is_supported_body(model):
            name = type(model).__name__
            reason = f"{name} was called without its output layer, or through .forward; call the whole model(...)"
        else:
            return stock(model, *args, **kwargs)
        return _fall_back(scope, reason, partial(stock, model, *args, **kwargs))

    return call

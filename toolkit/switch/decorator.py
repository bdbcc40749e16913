"""`@inference`: a scope around each call of a function, generator, coroutine or async generator."""

import inspect
import operator
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import nullcontext
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast, overload

from torch import nn

from graphswitch.choices import Speculate
from graphswitch.models.internals import PreTrainedModel
from graphswitch.ops.runtime.report import Report
from graphswitch.ops.runtime.scope import Scope, active_scope

from .calls import switching_scope
from .scopes import Options, checked_options, opened
from .suspendable import Suspendable
from .swaps import swap
from .ways import call_method

F = TypeVar("F", bound=Callable[..., Any])


@overload
def inference(function: F, /) -> F: ...
@overload
def inference(
    *,
    mode: str | None = None,
    strict: bool = False,
    invariant: bool = False,
    quantize: str | None = None,
    quantize_cache: str | None = None,
    prefix_cache: bool | None = None,
    speculate: Speculate = None,
    profile: bool = False,
) -> Callable[[F], F]: ...
def inference(
    function: Any = None,
    /,
    *,
    mode: str | None = None,
    strict: bool = False,
    invariant: bool = False,
    quantize: str | None = None,
    quantize_cache: str | None = None,
    prefix_cache: bool | None = None,
    speculate: Speculate = None,
    profile: bool = False,
) -> Any:
    """Run each call of the function in a scope, with the options of `gs.mode`.

    A generator's scope opens when it is first advanced, and is in force only while its body runs. The
    function's `report` is that of its latest call.
    """
    options = checked_options(mode, strict, invariant, quantize, quantize_cache, prefix_cache, speculate, profile)
    return partial(decorate, options) if function is None else decorate(options, function)


def decorate(options: Options, target: F, swapped: str | None = None, owner: object = None) -> F:
    """`swapped` names a module for `gs.swap` within each call's scope. The `owner` gets each call's report too."""
    if isinstance(target, staticmethod | classmethod):
        return cast(F, type(target)(decorate(options, target.__func__, swapped)))
    if not callable(target):
        raise TypeError(f'gs.inference decorates a function, not {target!r}; name a mode as mode="eager"')
    if isinstance(target, nn.Module):
        return cast(F, _ModelInMode(target, partial(decorate, options, swapped=swapped)))
    body = target if inspect.isroutine(target) or hasattr(target, "func") else type(target).__call__
    if inspect.isgeneratorfunction(body):
        wrap = _generator
    elif inspect.iscoroutinefunction(body):
        wrap = _coroutine
    elif inspect.isasyncgenfunction(body):
        wrap = _async_generator
    else:
        wrap = _function
    setting = _Setting(options, swapped, [] if owner is None else [vars(owner)])
    decorated = wraps(target)(wrap(target, setting))
    setting.owners.append(vars(decorated))  # and not the function, which would keep itself and its model alive
    vars(decorated)["report"] = Report(options.mode or "auto")
    return cast(F, decorated)


class _Setting(NamedTuple):
    """How each call's scope is opened, and who gets its report."""

    options: Options
    swapped: str | None
    owners: list[dict[str, Any]]  # their attributes

    def publish(self, scope: Scope) -> None:
        for owner in self.owners:
            owner["report"] = scope.report


class _ModelInMode:
    """Stands for a module, and opens a scope around each call of it or of a method that its own class adds."""

    def __init__(self, model: nn.Module, in_scope: Callable[..., Any]) -> None:
        latest = SimpleNamespace(report=Report("auto"))
        call = in_scope(partial(operator.call, model), owner=latest)
        vars(self).update(__wrapped__=model, _in_scope=in_scope, _latest=latest, _call=call)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, as pipelines ask."""
        return type(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        model = vars(self)["__wrapped__"]
        if name == "report" and not hasattr(model, name):
            return self._latest.report
        if not inspect.ismethod(value := getattr(model, name)):
            return value

        @wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            is_own = name.startswith("generate") or not hasattr(PreTrainedModel, name)
            function = self._in_scope(partial(_call_method, model, value), owner=self._latest) if is_own else value
            result = function(*args, **kwargs)
            return self if result is model else result  # as `to` and `eval` give

        return method

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModelInMode, (self.__wrapped__, self._in_scope)

    def __repr__(self) -> str:
        return f"gs.inference({self.__wrapped__!r})"


def _call_method(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """If the module holds a transformers model, our stand-ins take that model's calls, so the method is left alone."""
    if (scope := switching_scope()) is None or any(isinstance(part, PreTrainedModel) for part in module.modules()):
        return method(*args, **kwargs)
    return call_method(scope, module, partial(method, *args, **kwargs))


def _function(target: Callable[..., Any], setting: _Setting) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        options, swapped, _ = setting
        with opened(options, active_scope()) as scope, nullcontext() if swapped is None else swap(swapped):
            setting.publish(scope)
            result = target(*args, **kwargs)
        inherited = scope.invariant, *scope.quantisation, scope.prefix_cache, scope.speculate
        later = setting._replace(options=Options(scope.mode, options.strict, *inherited, options.profile))
        # A plain function, or another decorator, may hand back a body that has yet to run.
        if inspect.isgenerator(result):
            return _generator(lambda: result, later)()
        if inspect.iscoroutine(result):
            return _coroutine(lambda: result, later)()
        if inspect.isasyncgen(result):
            return _async_generator(lambda: result, later)()
        return result

    return call


def _suspendable(setting: _Setting) -> Suspendable:
    suspendable = Suspendable(setting.options, setting.swapped)
    setting.publish(suspendable.scope)
    return suspendable


def _generator(target: Callable[..., Any], setting: _Setting) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with _suspendable(setting) as scope:
            return (yield from scope.drive(target(*args, **kwargs)))

    return call


def _coroutine(target: Callable[..., Any], setting: _Setting) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with _suspendable(setting) as scope:
            return await scope.wait(target(*args, **kwargs))

    return call


def _async_generator(target: Callable[..., Any], setting: _Setting) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with _suspendable(setting) as scope:
            body = target(*args, **kwargs)
            step = _first_step(body)
            while True:
                try:
                    item = await scope.wait(step)
                except StopAsyncIteration:
                    return
                try:
                    step = body.asend((yield item))
                except BaseException as error:
                    step = body.athrow(error)

    return call


def _first_step(body: AsyncGenerator[Any, Any]) -> Any:
    """Start the body unseen by the event loop, which at shutdown would close it directly, outside the scope."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return body.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)

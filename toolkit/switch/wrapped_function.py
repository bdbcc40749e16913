"""A scope around each call of a function, generator, coroutine or async generator."""

import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import update_wrapper
from typing import Any

from graphswitch.ops.runtime.report import Report
from graphswitch.ops.runtime.scope import Scope, active_scope

from .scopes import Options, opened
from .suspendable import Suspendable
from .swaps import swap


@dataclass(frozen=True)
class ScopeSettings:
    """How each call's scope is opened, and where its report goes.

    It is no tuple, since a capture's `Watch` looks inside those, and would take each new report for a change.

    Attributes:
        swapped: names a module for `gs.swap` within the scope.
        attributes: the wrapper's, which get each call's `report`. A reference to the wrapper itself would be a cycle,
            and would keep its model alive.
    """

    options: Options
    swapped: str | None
    attributes: dict[str, Any]
    first_report: Report | None = None

    def publish(self, report: Report) -> None:
        """An outer decorator has copied the wrapper's first report, so that one shows each later call too."""
        self.attributes["report"] = report
        if self.first_report is not None:
            self.first_report.__dict__ = report.__dict__


def empty_report(options: Options) -> Report:
    """A wrapper's `report` until its first call."""
    return Report(options.mode or "auto")


def wrap_function(target: Callable[..., Any], options: Options, swapped: str | None) -> Callable[..., Any]:
    """The wrapper is of the target's kind, such as a coroutine function."""
    settings = ScopeSettings(options, swapped, attributes={}, first_report=empty_report(options))
    body = target if inspect.isroutine(target) or hasattr(target, "func") else type(target).__call__
    if inspect.isgeneratorfunction(body):
        wrapper = _generator(target, settings)
    elif inspect.iscoroutinefunction(body):
        wrapper = _coroutine(target, settings)
    elif inspect.isasyncgenfunction(body):
        wrapper = _async_generator(target, settings)
    else:
        wrapper = in_scope(target, settings)
    wrapper.__dict__ = settings.attributes
    update_wrapper(wrapper, target)
    settings.attributes["report"] = settings.first_report  # last, since the target may have a `report` of its own
    return wrapper


def in_scope(target: Callable[..., Any], settings: ScopeSettings) -> Callable[..., Any]:
    """For a plain function. It may still hand back a body that has yet to run, as another decorator does."""

    def call(*args: Any, **kwargs: Any) -> Any:
        options, swapped = settings.options, settings.swapped
        with opened(options, active_scope()) as scope, nullcontext() if swapped is None else swap(swapped):
            settings.publish(scope.report)
            result = target(*args, **kwargs)
        if inspect.isgenerator(result):
            return _generator(lambda: result, _continuing(scope, settings))()
        if inspect.iscoroutine(result):
            return _coroutine(lambda: result, _continuing(scope, settings))()
        if inspect.isasyncgen(result):
            return _async_generator(lambda: result, _continuing(scope, settings))()
        return result

    return call


def _continuing(scope: Scope, settings: ScopeSettings) -> ScopeSettings:
    """With all that the scope inherited, since the scopes around it may have closed when the body runs."""
    options = settings.options._replace(
        mode=scope.mode,
        invariant=scope.invariant,
        quantize=scope.quantize,
        quantize_cache=scope.quantize_cache,
        prefix_cache=scope.prefix_cache,
        speculate=scope.speculate,
    )
    return replace(settings, options=options)


def _suspendable(settings: ScopeSettings) -> Suspendable:
    suspendable = Suspendable(settings.options, settings.swapped)
    settings.publish(suspendable.scope.report)
    return suspendable


def _generator(target: Callable[..., Any], settings: ScopeSettings) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with _suspendable(settings) as scope:
            return (yield from scope.drive(target(*args, **kwargs)))

    return call


def _coroutine(target: Callable[..., Any], settings: ScopeSettings) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with _suspendable(settings) as scope:
            return await scope.wait(target(*args, **kwargs))

    return call


def _async_generator(target: Callable[..., Any], settings: ScopeSettings) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with _suspendable(settings) as scope:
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

"""`@inference`: a scope around each call of a function, generator, coroutine or async generator."""

import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial, wraps
from types import coroutine
from typing import Any, NamedTuple, TypeVar, cast, overload

from graphswitch.models.quantising import checked_quantize
from graphswitch.ops.scope import Scope, active_scope, innermost

from . import scopes
from .names import checked_mode
from .swaps import in_force, swap

F = TypeVar("F", bound=Callable[..., Any])


@overload
def inference(function: F, /) -> F: ...
@overload
def inference(
    *, mode: str | None = None, strict: bool = False, invariant: bool = False, quantize: str | None = None
) -> Callable[[F], F]: ...
def inference(
    function: Any = None,
    /,
    *,
    mode: str | None = None,
    strict: bool = False,
    invariant: bool = False,
    quantize: str | None = None,
) -> Any:
    """Run each call of the function in a scope, with the options of `gs.mode`.

    A generator's scope opens when it is first advanced, and is in force only while its body runs.
    """
    options = Options(None if mode is None else checked_mode(mode), strict, invariant, checked_quantize(quantize))
    return partial(decorate, options) if function is None else decorate(options, function)


class Options(NamedTuple):
    mode: str | None = None
    strict: bool = False
    invariant: bool = False
    quantize: str | None = None
    swapped: str | None = None  # a module whose twins are in force within the scope


def decorate(options: Options, target: F) -> F:
    if isinstance(target, staticmethod | classmethod):
        return cast(F, type(target)(decorate(options, target.__func__)))
    if not callable(target):
        raise TypeError(f'gs.inference decorates a function, not {target!r}; name a mode as mode="eager"')
    body = target if inspect.isroutine(target) or hasattr(target, "func") else type(target).__call__
    if inspect.isgeneratorfunction(body):
        wrap = _generator
    elif inspect.iscoroutinefunction(body):
        wrap = _coroutine
    else:
        wrap = _async_generator if inspect.isasyncgenfunction(body) else _function
    return cast(F, wraps(target)(wrap(target, options)))


class _Suspendable:
    """A scope for a body that pauses. Whatever scopes and swaps the body opens pause with it."""

    def __init__(self, options: Options) -> None:
        self._scope = scopes.open_scope(
            options.mode, options.strict, options.invariant, active_scope(), options.quantize
        )
        self._innermost: Scope | None = self._scope
        self._swaps = in_force.get()
        with self.resumed():
            self._swap = None if options.swapped is None else swap(options.swapped).__enter__()

    def close(self) -> None:
        if self._swap is not None:
            self._swap.undo()
        scopes.close_scope(self._scope)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        callers_scope, callers_swaps = innermost.get(), in_force.get()
        innermost.set(self._innermost)
        in_force.set(self._swaps)
        try:
            yield
        finally:
            self._innermost, self._swaps = innermost.get(), in_force.get()
            innermost.set(callers_scope)
            in_force.set(callers_swaps)

    def drive(self, body: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """`yield from body`, with the scope in force only between the yields."""
        resume: Callable[[Any], Any] = body.send
        value: Any = None
        while True:
            with self.resumed():
                try:
                    item = resume(value)
                except StopIteration as stop:
                    return stop.value
            try:
                resume, value = body.send, (yield item)
            except BaseException as error:  # GeneratorExit too, so that the body's clean-up runs in the scope
                resume, value = body.throw, error

    @coroutine
    def wait(self, awaitable: Any) -> Generator[Any, Any, Any]:
        return (yield from self.drive(awaitable.__await__()))


def _function(target: Callable[..., Any], options: Options) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            scopes.mode(
                options.mode, strict=options.strict, invariant=options.invariant, quantize=options.quantize
            ) as scope,
            nullcontext() if options.swapped is None else swap(options.swapped),
        ):
            result = target(*args, **kwargs)
        later = options._replace(mode=scope.mode, invariant=scope.invariant, quantize=scope.quantize)
        # A plain function, or another decorator, may hand back a body that has yet to run.
        if inspect.isgenerator(result):
            return _generator(lambda: result, later)()
        if inspect.iscoroutine(result):
            return _coroutine(lambda: result, later)()
        return _async_generator(lambda: result, later)() if inspect.isasyncgen(result) else result

    return call


def _generator(target: Callable[..., Any], options: Options) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with closing(_Suspendable(options)) as scope:
            return (yield from scope.drive(target(*args, **kwargs)))

    return call


def _coroutine(target: Callable[..., Any], options: Options) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with closing(_Suspendable(options)) as scope:
            return await scope.wait(target(*args, **kwargs))

    return call


def _async_generator(target: Callable[..., Any], options: Options) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with closing(_Suspendable(options)) as scope:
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

"""A scope for a body that pauses, as a generator's or a coroutine's does."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from types import coroutine
from typing import Any

from graphswitch.ops.runtime.block import Block
from graphswitch.ops.runtime.scope import Scope, active_scope, innermost

from .scopes import Options, close_scope, open_scope, scope_for
from .swaps import in_force, swap


class Suspendable(Block["Suspendable"]):
    """Whatever scopes and swaps the body opens pause with it. `swapped` names a module to swap within the scope."""

    _swap: swap | None = None

    def __init__(self, options: Options, swapped: str | None) -> None:
        self.scope, self._swapped = scope_for(options, active_scope()), swapped
        self._innermost: Scope | None = self.scope
        self._swaps = in_force.get()

    def _open(self) -> "Suspendable":
        open_scope(self.scope)
        if self._swapped is not None:
            self._swap = swap(self._swapped)
            with self.resumed():
                self._swap.__enter__()
        return self

    def _close(self) -> None:
        if self._swap is not None:
            self._swap.undo()
        close_scope(self.scope)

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
        """`await awaitable`, with the scope in force only while that runs."""
        return (yield from self.drive(awaitable.__await__()))

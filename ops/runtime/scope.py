"""The current mode: which scope governs the running thread or task."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, Literal, NamedTuple, Protocol

from graphswitch.choices import MODES, Speculate

from .block import Block
from .report import Report, Timer

Event = Literal["accelerated", "compiles", "captures", "reused_tokens", "new_tokens"]
_LIBRARIES = ("graphswitch", "transformers", "torch", "contextlib")


class FallbackWarning(UserWarning):
    """Something in a scope ran in a slower way than its mode stands for."""


class FallbackError(RuntimeError):
    """Raised under `strict=True` in place of a `FallbackWarning`."""


class Quantisation(NamedTuple):
    """The `quantize` and `quantize_cache` options."""

    weights: str | None = None
    cache: str | None = None


UNQUANTISED = Quantisation()


class Interceptor(Protocol):
    """Takes a scope's op calls in place of their kernels. `graphswitch.graphs` compiles and records through it."""

    reaches_inner_scopes: bool

    def __call__(self, op: Any, scope: "Scope", values: tuple[Any, ...]) -> Any: ...


class Observer(Protocol):
    """`gs.verify`, watching a scope. Every scope inside it is held to its mode."""

    mode: str

    def generating(self, call: Any, requests: Any, is_plain: bool) -> Any:
        """Gives what is to be told of each step of a `generate` call, and of its end."""

    def returned_from(self, name: str, arguments: Any, result: Any) -> None:
        """Told of each call of a captured function, and each direct call of a model."""

    def own_code(self, model: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Makes each outermost call of a model that runs its own code."""


class Auditor(Protocol):
    """`gs.verify`, judging each op call of a scope. Nothing is then captured or replayed."""

    def op_call(self, op: Any, scope: "Scope", values: tuple[Any, ...], run: Callable[["Scope"], Any]) -> Any: ...

    def in_place_of(self, recording: Any, function: Callable[[], Any]) -> Any: ...

    def compiled_part(
        self, scope: "Scope", compiled: Callable[..., Any], plain: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any: ...


class Scope:
    """Code under one mode. Its public attributes are `mode`, `strict`, `invariant`, `quantize`,
    `quantize_cache`, `prefix_cache`, `speculate` and `report`.
    """

    def __init__(
        self,
        mode: str,
        strict: bool,
        parent: "Scope | None",
        interceptor: Interceptor | None = None,
        invariant: bool = False,
    ) -> None:
        self.mode = mode
        self.traits = MODES[mode]
        self.is_fast = self.traits.uses_kernels  # read at every op
        if parent and parent.interceptor and parent.interceptor.reaches_inner_scopes:
            interceptor = parent.interceptor
        self.interceptor: Interceptor | None = interceptor
        self.strict: bool = strict or (parent is not None and parent.strict)
        self.invariant: bool = invariant or (parent is not None and parent.invariant)
        self.quantisation: Quantisation = parent.quantisation if parent else UNQUANTISED
        self.prefix_cache: bool | None = parent.prefix_cache if parent else None
        self.speculate: Speculate = parent.speculate if parent else None
        self.observer: Observer | None = parent.observer if parent else None
        self.audit: Auditor | None = parent.audit if parent else None
        self.report = Report(mode)
        self.parent = parent
        self.is_open = True
        self.kept: dict[str, Any] = {}  # what the layers above cache until the scope closes
        self.reports: tuple[Report, ...] = (self.report, *(parent.reports if parent else ()))
        self.tallies: tuple[defaultdict[tuple[str, str], int], ...] = (  # of calls, by (op, kernel)
            self.report._calls,
            *(parent.tallies if parent else ()),
        )
        self.timers: tuple[Timer, ...] = parent.timers if parent else ()  # of the reports that have one

    def __repr__(self) -> str:
        options: dict[str, object] = {"strict": self.strict, "invariant": self.invariant, "quantize": self.quantize}
        options |= {"quantize_cache": self.quantize_cache, "speculate": self.speculate}
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"<{'open' if self.is_open else 'closed'} Scope {self.report._summary()}{given}>"

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self.report))

    def start_timing(self, timer: Timer) -> None:
        self.report._timer, self.timers = timer, (timer, *self.timers)

    @property
    def quantize(self) -> str | None:
        return self.quantisation.weights

    @property
    def quantize_cache(self) -> str | None:
        return self.quantisation.cache

    def count(self, event: Event, times: int = 1) -> None:
        for report in self.reports:
            vars(report)[event] += times

    def count_drafts(self, source: str, drafted: int, accepted: int) -> None:
        for report in self.reports:
            report.drafts[source] = report.drafts.get(source, 0) + drafted
            report.accepted += accepted

    def note_no_drafts(self, reason: str) -> None:
        for report in self.reports:
            report._no_drafts = reason

    def note_not_switched(self, reason: str) -> None:
        for report in self.reports:
            report._not_switched = report._not_switched or reason

    def count_way(self, way: str | None, reasons: Collection[str] = ()) -> None:
        for report in self.reports:
            report._note_way(way, reasons)

    def report_to(self, reports: Iterable[Report]) -> None:
        """Count in these reports too, as work that is done for several callers at once must."""
        self.reports = tuple(dict.fromkeys((*self.reports, *reports)))
        self.tallies = tuple(report._calls for report in self.reports)
        self.timers = tuple(report._timer for report in self.reports if report._timer is not None)

    def inner(self, mode: str, interceptor: Interceptor | None = None) -> Block["Scope"]:
        """A scope inside this one, for the length of one of our own calls."""
        scope = Scope(mode, self.strict, self)
        scope.interceptor = interceptor
        return _Inner(scope)

    def child(self) -> "Scope":
        """A scope just like this one, with a report of its own. It is not made current."""
        scope = Scope(self.mode, self.strict, self)
        scope.interceptor = self.interceptor
        return scope

    @contextmanager
    def tallied_at_the_end(self) -> Iterator["Scope"]:
        """A scope inside this one whose ops count in one tally, which is quicker, and then in all of the reports."""
        calls: defaultdict[tuple[str, str], int] = defaultdict(int)
        with self.inner(self.mode) as scope:
            scope.tallies = (calls,)
            try:
                yield scope
            finally:
                self.add_calls(calls)

    def add_calls(self, calls: Mapping[tuple[str, str], int]) -> None:
        """How often each (op, kernel) has run."""
        for tally in self.tallies:
            for call, count in calls.items():
                tally[call] += count

    def fall_back(self, reason: str, may_raise: bool = True) -> None:
        """Record that something takes the slow path. Warns once for each reason, or raises if strict."""
        is_news = reason not in self.reports[-1].fallbacks
        for report in self.reports:
            if reason not in report.fallbacks:
                report.fallbacks.append(reason)
        if self.strict and may_raise:
            raise FallbackError(f"strict=True forbids a fallback: {reason}")
        if is_news:
            warnings.warn(f"graphswitch fell back: {reason}", FallbackWarning, stacklevel=user_frame()[1])


class _Inner(Block[Scope]):
    def __init__(self, scope: Scope) -> None:
        self._scope, self._outer = scope, innermost.get()

    def _open(self) -> Scope:
        innermost.set(self._scope)
        return self._scope

    def _close(self) -> None:
        self._scope.is_open = False
        if innermost.get() is self._scope:
            innermost.set(self._outer)


class _Default:
    """The scope of every thread that has none of its own."""

    scope: Scope | None = None


innermost: ContextVar[Scope | None] = ContextVar("graphswitch_scope", default=None)
default = _Default()


def own_scope() -> Scope | None:
    """This context's innermost scope that is still open. Scopes may close in any order, from any thread."""
    scope = innermost.get()
    while scope is not None and not scope.is_open:
        scope = scope.parent
    return scope


def active_scope() -> Scope | None:
    return own_scope() or default.scope


def on_kernels(has_kernels: bool = True) -> Block[Scope]:
    """A scope for work beside the model's, such as preparing weights, whose ops count in no report."""
    mode = "eager" if has_kernels else "reference"
    return Scope(mode, strict=False, parent=None).inner(mode)


def current_mode() -> str | None:
    """The name of the mode in force here, or None outside any scope."""
    scope = active_scope()
    return None if scope is None else scope.mode


def current_quantisation() -> Quantisation:
    scope = active_scope()
    return UNQUANTISED if scope is None else scope.quantisation


def is_invariant() -> bool:
    scope = active_scope()
    return scope is not None and scope.invariant


def user_frame() -> tuple[FrameType | None, int]:
    """The innermost frame of the user's own code, and the `stacklevel` at which the caller finds it."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, depth = frame.f_back, depth + 1
    return frame, depth

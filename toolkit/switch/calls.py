"""The call of a model that is under way in this context, and how the report counts it."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from torch import nn

from graphswitch.graphs import idle
from graphswitch.ops.runtime.scope import Scope, active_scope

from .swapped.dispatch import unswapped

T = TypeVar("T")

_FASTEST_FIRST = ("decoder", "encoder", "traced", "swapped")


class Outcome:
    """How one `generate` call, or one direct call, ran. The report counts it once, under the fastest way it took.

    Attributes:
        refusals: why the decoder refused each model, since asking again is slow.
    """

    def __init__(self, is_counted: bool) -> None:
        self.ways: set[str] = set()
        self.refusals: dict[nn.Module, str] = {}
        self._is_counted = is_counted
        self._reasons: dict[tuple[str, str], str] = {}  # by the way that was missed, and the cause

    def note_way(self, way: str, scope: Scope) -> None:
        if self._is_counted and not self.ways:
            scope.count("accelerated")
        self.ways.add(way)

    def note_missed(self, way: str, cause: str, reason: str) -> None:
        """A model and its body give each cause once, though its first word may be each one's own name."""
        self._reasons.setdefault((way, cause.partition(" ")[2]), reason)

    def report(self, scope: Scope) -> None:
        if not self._is_counted or not self.ways:
            return
        way = min(self.ways, key=_FASTEST_FIRST.index)
        reasons = [] if way in ("decoder", "encoder") else list(self._reasons.values())
        if way == "swapped" and scope.traits.captures and all(missed != "traced" for missed, _ in self._reasons):
            reasons.append("not traced, because it decodes no token on a cache of transformers'")
        scope.count_way(way, reasons)


_outcome: ContextVar[Outcome | None] = ContextVar("graphswitch_outcome", default=None)
_running: ContextVar[object] = ContextVar("graphswitch_running", default=None)
_holder: ContextVar[object] = ContextVar("graphswitch_holder", default=None)
running_model = _running.get
"""The model or module within whose call this code is, once that call has found its way."""
current_holder = _holder.get
"""The module within whose call this code is, if that only holds a transformers model."""
_is_on_stock = ContextVar("graphswitch_on_stock", default=False)  # inside a fallback that has been reported


def switching_scope() -> Scope | None:
    """The scope in which to take over a call, or None if the call should run on stock with no warning."""
    scope = active_scope()
    return None if scope is None or not scope.traits.switches or _is_on_stock.get() else scope


def on_stock(scope: Scope, reason: str, run: Callable[[], T], may_raise: bool = True) -> T:
    scope.fall_back(reason, may_raise)
    return _with_value(_is_on_stock, True, partial(unswapped, run))


def as_one_call(scope: Scope, run: Callable[[], T], is_counted: bool = True) -> T:
    """The model calls that `run` makes count as one, or as none."""
    if _outcome.get() is not None:
        return run()
    outcome = Outcome(is_counted)
    try:
        return _with_value(_outcome, outcome, run)
    finally:
        outcome.report(scope)
        if "traced" in outcome.ways:
            idle.trim()


def current_outcome() -> Outcome:
    """Only within `as_one_call`."""
    outcome = _outcome.get()
    assert outcome is not None
    return outcome


def as_running(model: object, run: Callable[[], T]) -> T:
    return _with_value(_running, model, run)


def as_holder(module: object, run: Callable[[], T]) -> T:
    """Of several, the outermost counts."""
    return run() if _holder.get() is not None else _with_value(_holder, module, run)


def _with_value(variable: ContextVar[Any], value: Any, run: Callable[[], T]) -> T:
    """The variable is set inside the `try`, so that Ctrl-C cannot leave it set."""
    before = variable.get()
    try:
        variable.set(value)
        return run()
    finally:
        variable.set(before)

"""The current mode: which scope governs the running thread or task."""

import inspect
import warnings
from contextvars import ContextVar
from typing import Literal

from .report import Report

MODES = ("eager", "reference", "stock")
_LIBRARIES = ("graphswitch", "transformers", "torch", "contextlib")


class FallbackWarning(UserWarning):
    """Something in a scope ran on stock transformers, or on an op's definition, instead of a kernel."""


class FallbackError(RuntimeError):
    """Raised under `strict=True` in place of a `FallbackWarning`."""


class Scope:
    """One stretch of code under one mode. Its public attributes are `mode`, `strict` and `report`."""

    def __init__(self, mode: str, strict: bool, parent: "Scope | None") -> None:
        self.mode = mode
        self.strict: bool = strict or (parent is not None and parent.strict)
        self.report = Report(mode)
        self.parent = parent
        self.is_open = True
        self.reports: tuple[Report, ...] = (self.report, *(parent.reports if parent else ()))
        self.tallies = tuple(report._calls for report in self.reports)

    def count(self, event: Literal["accelerated", "compiles", "captures"]) -> None:
        for report in self.reports:
            vars(report)[event] += 1

    def fall_back(self, reason: str) -> None:
        """Record that something takes the slow path. Warns once for each reason, or raises if strict."""
        is_news = reason not in self.reports[-1].fallbacks
        for report in self.reports:
            if reason not in report.fallbacks:
                report.fallbacks.append(reason)
        if self.strict:
            raise FallbackError(f"strict=True forbids a fallback: {reason}")
        if is_news:
            warnings.warn(f"graphswitch fell back: {reason}", FallbackWarning, stacklevel=_user_depth())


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


def current_mode() -> str | None:
    """The name of the mode in force here, or None outside any scope."""
    scope = active_scope()
    return None if scope is None else scope.mode


def _user_depth() -> int:
    """The `stacklevel` at which the caller's warning points at the user's own line."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, depth = frame.f_back, depth + 1
    return depth

"""Names each kernel's run for torch.profiler, and times it for the reports that have asked."""

import time
from collections.abc import Callable
from typing import TypeVar

from .scope import Scope
from .torch_internals import RecordFunction, is_profiling

T = TypeVar("T")


def is_watched(scope: Scope) -> bool:
    return bool(scope.timers) or is_profiling()


def watched(op: str, scope: Scope, run: Callable[[], T], is_timed: bool = True) -> T:
    """A GPU's kernel is not `is_timed`, since its call returns before it has run."""
    with RecordFunction(f"graphswitch::{op}"):
        start = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - start
    if is_timed:
        for timer in scope.timers:
            timer.op_seconds[op] += seconds
    return result

"""PaddleNLP's two names for the switch, so that its code ports by changing an import."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from graphswitch.ops.runtime.scope import Scope

from .decorator import decorate
from .scopes import Options, mode
from .swaps import swap

F = TypeVar("F", bound=Callable[..., Any])

_MODULE = "paddlenlp_ops"


@contextmanager
def dynamic_graph_pybind_context() -> Iterator[Scope]:
    """`gs.mode()` with `gs.swap("paddlenlp_ops")` inside it."""
    with mode() as scope, swap(_MODULE):
        yield scope


def auto_dynamic_graph_pybind(func: F) -> F:
    """`@gs.inference` with `gs.swap("paddlenlp_ops")` inside each call."""
    return decorate(Options(), func, swapped=_MODULE)

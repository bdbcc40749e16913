"""Scopes open and close here. transformers is patched while any is open, and only then."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, NoReturn

from graphswitch.eager import cuda as cuda  # which registers its kernels
from graphswitch.eager.cpu import select_instruction_set
from graphswitch.graphs.definitions import COMPILED_DEFINITIONS
from graphswitch.models.quantising import checked_quantisation
from graphswitch.ops.scope import Quantisation, Scope, active_scope, default, innermost, own_scope

from . import swaps
from .names import checked_mode, mode_from_environment
from .patches import Patches

_open: dict[Scope, int] = {}  # with the thread that opened each


class Options(NamedTuple):
    """What `gs.mode`, `gs.inference` and `gs.enable` take."""

    mode: str | None = None
    strict: bool = False
    invariant: bool = False
    quantize: str | None = None
    quantize_cache: str | None = None


def checked_options(mode: str | None, strict: bool, invariant: bool, *quantisation: str | None) -> Options:
    for name, flag in (("strict", strict), ("invariant", invariant)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, but is {flag!r}")
    return Options(
        None if mode is None else checked_mode(mode), strict, invariant, *checked_quantisation(*quantisation)
    )


def new_scope(name: str, strict: bool, invariant: bool, parent: Scope | None = None) -> Scope:
    """A scope that governs ops alone. It does not patch transformers, and needs no closing."""
    return Scope(name, strict, parent, COMPILED_DEFINITIONS if name == "graph" else None, invariant)


def open_scope(options: Options, parent: Scope | None) -> Scope:
    """A named mode beats the parent's, which beats the environment. The caller makes the scope current."""
    name = options.mode
    if parent is not None and parent.observer is not None:
        name = parent.observer.mode
        if options.quantize or options.quantize_cache:
            raise ValueError("gs.verify cannot judge a quantised model; `graphswitch verify --ops` checks its kernels")
    name = name or (parent.mode if parent else mode_from_environment())
    scope = new_scope(name, options.strict, options.invariant, parent)
    scope.quantisation = Quantisation(
        options.quantize or scope.quantize, options.quantize_cache or scope.quantize_cache
    )
    with swaps.lock:
        select_instruction_set()
        _open[scope] = threading.get_ident()
        _patches.install()
        swaps.DISPATCHERS.install()
    return scope


def close_scope(scope: Scope) -> None:
    with swaps.lock:
        scope.is_open, scope.kept = False, {}
        _open.pop(scope, None)
        if not _open:
            _patches.remove()
            swaps.DISPATCHERS.remove()


@contextmanager
def opened(options: Options, parent: Scope | None) -> Iterator[Scope]:
    """A scope that is current for one block of our own code, which neither pauses nor changes threads."""
    scope = open_scope(options, parent)
    token = innermost.set(scope)
    try:
        yield scope
    finally:
        innermost.reset(token)
        close_scope(scope)


class mode:
    """Run a `with` block in a mode. Yields the scope, whose `report` says what ran.

    Args:
        name: the mode; by default the enclosing scope's, or else the one in DYNAMIC_INFERENCE_MODE.
        strict: raise `FallbackError` instead of falling back, here and in inner scopes.
        invariant: on CUDA, make a request's bits independent of its batch, here and in inner scopes, at some
            cost in speed. On the CPU they always are.
        quantize: "int8" or "int4", to run on a rounded copy of the weights, here and in inner scopes. It is lossy.
        quantize_cache: "int8", to keep keys and values in 8 bits, here and in inner scopes. It is lossy.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        strict: bool = False,
        invariant: bool = False,
        quantize: str | None = None,
        quantize_cache: str | None = None,
    ) -> None:
        self._options = checked_options(name, strict, invariant, quantize, quantize_cache)
        self._scope: Scope | None = None

    def __enter__(self) -> Scope:
        if self._scope is not None:
            raise RuntimeError("this gs.mode(...) is already open; make a new one for each with block")
        self._outer = own_scope()
        self._scope = open_scope(self._options, active_scope())
        innermost.set(self._scope)
        return self._scope

    def __exit__(self, *error: object) -> None:
        if self._scope is not None:
            if innermost.get() is self._scope:
                innermost.set(self._outer)
            close_scope(self._scope)
            self._scope = self._outer = None

    def __call__(self, function: object) -> NoReturn:
        raise TypeError("gs.mode(...) opens a with block; to decorate a function, use @gs.inference(mode=...)")


def enable(
    name: str | None = None,
    *,
    strict: bool = False,
    invariant: bool = False,
    quantize: str | None = None,
    quantize_cache: str | None = None,
) -> Scope:
    """Set the mode of every thread that has no scope of its own, until `disable`. Returns that scope."""
    with swaps.lock:
        scope = open_scope(checked_options(name, strict, invariant, quantize, quantize_cache), None)
        _set_default(scope)
        return scope


def disable() -> None:
    """Undo `enable`. Scopes that are open stay so."""
    with swaps.lock:
        _set_default(None)


def _set_default(scope: Scope | None) -> None:
    previous, default.scope = default.scope, scope
    if previous is not None:
        close_scope(previous)


def _continued(origin: Scope) -> AbstractContextManager[Scope]:
    """Carry a scope into this thread. The origin may have closed by now; its report still counts the work."""
    return opened(Options(origin.mode), origin)


def _forget_other_threads() -> None:
    """The child of a fork has one thread, so nothing would ever close the scopes of the others."""
    swaps.lock = threading.RLock()
    for scope, thread in list(_open.items()):
        if thread != threading.get_ident() and scope not in (default.scope, own_scope()):
            close_scope(scope)


_patches = Patches(_continued)
os.register_at_fork(after_in_child=_forget_other_threads)

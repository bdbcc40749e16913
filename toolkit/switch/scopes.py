"""Scopes open and close here. transformers is patched while any is open, and only then."""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from graphswitch.choices import (
    MODES,
    Speculate,
    check_quantisation,
    check_speculate,
    checked_mode,
    mode_from_environment,
)
from graphswitch.eager import cuda as cuda  # which registers its kernels
from graphswitch.eager.cpu import select_instruction_set
from graphswitch.graphs.definitions import COMPILED_DEFINITIONS
from graphswitch.models.bandwidth import read_bandwidth
from graphswitch.models.quantised.quantising import refuse_in_verify, rounding_of
from graphswitch.ops.runtime.block import Block
from graphswitch.ops.runtime.report import Timer
from graphswitch.ops.runtime.scope import Quantisation, Scope, active_scope, default, innermost, own_scope

from . import swaps
from .patches import Patches

_open: dict[Scope, int] = {}  # with the thread that opened each


class Options(NamedTuple):
    """What `gs.mode`, `gs.inference` and `gs.enable` take."""

    mode: str | None = None
    strict: bool = False
    invariant: bool = False
    quantize: str | None = None
    quantize_cache: str | None = None
    prefix_cache: bool | None = None
    speculate: Speculate = None
    profile: bool = False


def checked_options(*values: Any) -> Options:
    given = Options(*values)
    prefix_cache = False if given.prefix_cache is None else given.prefix_cache
    flags = {
        "strict": given.strict,
        "invariant": given.invariant,
        "prefix_cache": prefix_cache,
        "profile": given.profile,
    }
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, but is {flag!r}")
    check_quantisation(given.quantize, given.quantize_cache)
    check_speculate(given.speculate)
    return given._replace(mode=None if given.mode is None else checked_mode(given.mode))


def new_scope(name: str, strict: bool, invariant: bool, parent: Scope | None = None) -> Scope:
    """A scope that governs ops alone. It does not patch transformers, and needs no closing."""
    return Scope(name, strict, parent, COMPILED_DEFINITIONS if MODES[name].compiles else None, invariant)


def mode_within(parent: Scope | None, named: str | None) -> str:
    """`gs.verify`'s mode beats a named one, which beats the parent's, which beats the environment's."""
    if parent is not None and parent.observer is not None:
        return parent.observer.mode
    return named or (mode_from_environment() if parent is None else parent.mode)


def scope_for(options: Options, parent: Scope | None) -> Scope:
    """Nothing is patched until `open_scope`."""
    if rounding_of(options.quantize) or options.quantize_cache:
        refuse_in_verify(parent)
    scope = new_scope(mode_within(parent, options.mode), options.strict, options.invariant, parent)
    scope.quantisation = Quantisation(
        options.quantize or scope.quantize, options.quantize_cache or scope.quantize_cache
    )
    if options.prefix_cache is not None:
        scope.prefix_cache = options.prefix_cache
    if options.speculate is not None:
        scope.speculate = options.speculate
    if options.profile:
        scope.start_timing(Timer(read_bandwidth))
    return scope


def open_scope(scope: Scope) -> None:
    with swaps.lock:
        select_instruction_set()
        _open[scope] = threading.get_ident()
        _patches.install()
        swaps.DISPATCHERS.install()


def open_scopes() -> list[Scope]:
    return list(_open)


def close_scope(scope: Scope) -> None:
    with swaps.lock:
        scope.is_open, scope.kept = False, {}
        _open.pop(scope, None)
        if not _open:
            _patches.remove()
            swaps.DISPATCHERS.remove()


class _Current(Block[Scope]):
    """A scope that is current for one block."""

    _scope: Scope | None = None

    def __init__(self, options: Options, parent: Callable[[], Scope | None]) -> None:
        self._options, self._parent = options, parent

    def _open(self) -> Scope:
        self._outer = own_scope()
        self._scope = scope = scope_for(self._options, self._parent())
        open_scope(scope)
        innermost.set(scope)
        return scope

    def _close(self) -> None:
        if self._scope is not None:
            if innermost.get() is self._scope:
                innermost.set(self._outer)
            close_scope(self._scope)
            self._scope = self._outer = None


def opened(options: Options, parent: Scope | None) -> Block[Scope]:
    """As `gs.mode`, but the parent is given, and need not be the current scope."""
    return _Current(options, lambda: parent)


class mode(_Current):
    """Run a `with` block in a mode. Yields the scope, whose `report` says what ran.

    Args:
        name: the mode; by default the enclosing scope's, or else the one in DYNAMIC_INFERENCE_MODE.
        strict: raise `FallbackError` instead of falling back, here and in inner scopes.
        invariant: on CUDA, make a request's bits independent of its batch, here and in inner scopes, at some
            cost in speed. On the CPU they always are.
        quantize: "int8" or "int4", to run on a rounded copy of the weights, here and in inner scopes. It is lossy.
            "lossless" packs bfloat16 weights instead, for the same bits sooner.
        quantize_cache: "int8", to keep keys and values in 8 bits, here and in inner scopes. It is lossy.
        prefix_cache: whether a call reuses what earlier calls computed for the same first tokens, here and in inner
            scopes. By default it does wherever that changes no bit.
        speculate: "self" to draft with a 4-bit copy of the model, "ngram" to draft from the text so far, or False for
            no drafts, here and in inner scopes. By default `auto` drafts where that pays, and other modes do not.
        profile: have the report time each op, and say how near decoding came to the memory's bandwidth.
    """

    _name = "gs.mode(...)"

    def __init__(
        self,
        name: str | None = None,
        *,
        strict: bool = False,
        invariant: bool = False,
        quantize: str | None = None,
        quantize_cache: str | None = None,
        prefix_cache: bool | None = None,
        speculate: Speculate = None,
        profile: bool = False,
    ) -> None:
        options = checked_options(name, strict, invariant, quantize, quantize_cache, prefix_cache, speculate, profile)
        super().__init__(options, active_scope)

    def __call__(self, function: object) -> NoReturn:
        raise TypeError("gs.mode(...) opens a with block; to decorate a function, use @gs.inference(mode=...)")


def enable(
    name: str | None = None,
    *,
    strict: bool = False,
    invariant: bool = False,
    quantize: str | None = None,
    quantize_cache: str | None = None,
    prefix_cache: bool | None = None,
    speculate: Speculate = None,
    profile: bool = False,
) -> Scope:
    """Set the mode of every thread that has no scope of its own, until `disable`. Returns that scope."""
    options = checked_options(name, strict, invariant, quantize, quantize_cache, prefix_cache, speculate, profile)
    scope = scope_for(options, parent=None)
    _set_default(scope)
    return scope


def disable() -> None:
    """Undo `enable`. Scopes that are open stay so."""
    _set_default(None)


def _set_default(scope: Scope | None) -> None:
    with swaps.lock:
        previous = default.scope
        try:
            if scope is not None:
                open_scope(scope)
            default.scope = scope
            if previous is not None:
                close_scope(previous)
        except BaseException:  # whichever of the two is not the default must not stay open
            if (other := previous if default.scope is scope else scope) is not None:
                close_scope(other)
            raise


def _continued(origin: Scope) -> Block[Scope]:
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

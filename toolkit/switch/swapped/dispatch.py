"""Takes over a few of torch's ops in one thread, as autocast does: under a dispatch key that only that thread has on.

So nothing is patched, and every other op costs what it did.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import is_grad_enabled

from graphswitch.eager.cpu import has_only_our_kernels, torch_forms
from graphswitch.graphs.definitions import COMPILED_DEFINITIONS
from graphswitch.ops.runtime import torch_internals
from graphswitch.ops.runtime.profiling import is_watched
from graphswitch.ops.runtime.report import TORCH
from graphswitch.ops.runtime.scope import Scope, active_scope, innermost
from graphswitch.ops.runtime.torch_internals import below_swapping, is_autocasting, is_transformed

from .beams import sharing
from .heavy_ops import BMM_AND_CONV, GELUS, HEAVY_OPS, Swap

T = TypeVar("T")

# The second key is for ops that are ours only in some dtypes, since a call that merely passes through Python costs more
# than a small matmul.
_KEY, _SECOND_KEY = torch_internals.SPARE_KEYS
if torch_internals.incompatibility("swap") is None:
    _BELOW = torch_internals.keys_after(_SECOND_KEY)
_registering = threading.Lock()


class _Shortcut(NamedTuple):
    """What the fast paths need. It is valid only in the scope in which it was made."""

    innermost: Scope | None
    tallies: Any
    max_tokens: dict[torch.dtype, int]
    kernel_name: str
    kernels: Any


class _Current(threading.local):
    swap: Swap | None = None
    shortcut: _Shortcut | None = None
    is_own_code = False


_current = _Current()


def current_swap() -> Swap | None:
    return _current.swap


def is_own_code() -> bool:
    return _current.is_own_code


def as_own_code(run: Callable[[], T]) -> T:
    """Models that `run` calls run their own code. They are neither traced nor moved to the built-in decoder."""
    before = _current.is_own_code
    try:
        _current.is_own_code = True
        return run()
    finally:
        _current.is_own_code = before


def with_swap(swap: Swap | None, run: Callable[[], T]) -> T:
    """With None, the ops are torch's again. It is no `with` block, since Ctrl-C could skip the end of one."""
    with _registering:
        _libraries()
    before = _current.swap, _current.shortcut
    try:
        _current.swap, _current.shortcut = swap, _shortcut_for(swap)
        with (
            torch_internals.IncludeDispatchKeyGuard(_KEY),
            torch_internals.IncludeDispatchKeyGuard(_SECOND_KEY),
            torch_internals.SetExcludeDispatchKeyGuard(_KEY, swap is None or not swap.takes_any),
            torch_internals.SetExcludeDispatchKeyGuard(_SECOND_KEY, swap is None or not swap.takes_bmm_and_conv),
        ):
            return run()
    finally:
        _current.swap, _current.shortcut = before


def unswapped(run: Callable[[], T]) -> T:
    return run() if _current.swap is None else with_swap(None, run)


@cache
def _libraries() -> tuple[Any, Any]:
    """The kernels stay registered for as long as these live."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    for key, table in zip(torch_internals.SPARE_KEY_NAMES, (HEAVY_OPS, BMM_AND_CONV), strict=True):
        others.fallback(torch.library.fallthrough_kernel, key)
        for name, ours in table.items():
            kernel = _kernel(name, ours)
            if name == "linear":
                kernel = _with_shortcut(kernel)
            elif name in _ROW_WISE:
                kernel = _with_row_wise_shortcut(kernel, *_ROW_WISE[name])
            aten.impl(name, kernel, key, with_keyset=True)
    for spare in torch_internals.SPARE_KEYS:
        _let_higher_order_ops_through(spare)
    return others, aten


def _let_higher_order_ops_through(key: Any) -> None:
    """`torch.cond`, flex attention and their like are dispatched in Python, which knows nothing of a fallback."""
    torch_internals.higher_order_fallthrough_keys.append(key)  # for those that are not imported yet
    for op in list(torch_internals.higher_order_ops.values()):
        op.fallthrough(key)


def _kernel(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    name, _, overload = name.partition(".")
    stock = getattr(getattr(torch.ops.aten, name), overload or "default")
    left = {(name, TORCH): 1}

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if is_autocasting():  # which comes back here with the tensors converted
            return stock.redispatch(keys & _BELOW, *args, **kwargs)
        with below_swapping():
            swap, scope = _current.swap, active_scope()
            if swap is None or scope is None or not scope.traits.switches or is_grad_enabled() or is_transformed():
                return stock(*args, **kwargs)
            if (result := ours(swap, *args, **kwargs)) is not None:
                return result
            scope.add_calls(left)
            return stock(*args, **kwargs)

    return kernel


def _with_shortcut(general: Callable[..., Any]) -> Callable[..., Any]:
    """A decode step comes through here hundreds of times, so in the usual case C++ makes all of the checks."""

    def linear(keys: Any, x: Any, matrix: Any, bias: Any = None) -> Any:
        shortcut = _current.shortcut
        if shortcut is None or innermost.get() is not shortcut.innermost or is_grad_enabled() or is_autocasting():
            return general(keys, x, matrix, bias)
        _, tallies, max_tokens, kernel_name, kernels = shortcut  # one unpacking is quicker than four lookups
        if not x.is_cpu or x.is_nested or not (tokens := max_tokens.get(x.dtype)):
            return general(keys, x, matrix, bias)
        if ((rank := x.ndim) > 1 and x.numel() > tokens * x.shape[-1]) or sharing(x) > 1:
            return general(keys, x, matrix, bias)
        if (result := kernels.torch_linear(rank, tokens, x, matrix, bias)) is NotImplemented:
            return general(keys, x, matrix, bias)
        for tally in tallies:
            tally["linear", kernel_name] += 1
        return result

    return linear


def _layer_norm(
    kernels: Any, x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    fits = bias is not None and len(shape) == 1 and x.shape[-1:] == (shape[0],)
    return kernels.torch_layer_norm(x, weight, bias, eps, None) if fits else NotImplemented


_ROW_WISE: dict[str, tuple[str, Callable[..., Any]]] = {  # by torch's name: our op's, and a call that may decline
    "layer_norm": ("layer_norm", _layer_norm),
    "gelu": (
        "activation",
        lambda kernels, x, approximate="none": kernels.torch_activation(x, GELUS.get(approximate, "")),
    ),
    "silu": ("activation", lambda kernels, x: kernels.torch_activation(x, "silu")),
}


def _with_row_wise_shortcut(general: Callable[..., Any], name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    """As for `linear`. Checks in Python would make these slower than torch's own."""

    def kernel(keys: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        shortcut = _current.shortcut
        if shortcut is None or innermost.get() is not shortcut.innermost or is_grad_enabled() or is_autocasting():
            return general(keys, x, *args, **kwargs)
        if not x.is_cpu or x.is_nested or (result := run(shortcut.kernels, x, *args, **kwargs)) is NotImplemented:
            return general(keys, x, *args, **kwargs)
        for tally in shortcut.tallies:
            tally[name, shortcut.kernel_name] += 1
        return result

    return kernel


def _shortcut_for(swap: Swap | None) -> _Shortcut | None:
    scope = active_scope()
    if swap is None or swap.copies or scope is None or not scope.is_fast or scope.audit or not has_only_our_kernels():
        return None
    if scope.interceptor not in (None, COMPILED_DEFINITIONS) or is_watched(scope):
        return None
    max_tokens = {
        dtype: min(sizes.tokens, sizes.few_tokens, sizes.transposed_tokens)
        for dtype, sizes in swap.limits.on_cpu.items()
    }
    return _Shortcut(innermost.get(), scope.tallies, max_tokens, *torch_forms())

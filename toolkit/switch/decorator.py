"""`@inference`: a scope around each call of a function or a model."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast, overload

from torch import nn

from graphswitch.choices import Speculate

from .scopes import Options, checked_options
from .wrapped_function import wrap_function
from .wrapped_model import WrappedModel

F = TypeVar("F", bound=Callable[..., Any])


@overload
def inference(function: F, /) -> F: ...
@overload
def inference(
    *,
    mode: str | None = None,
    strict: bool = False,
    invariant: bool = False,
    quantize: str | None = None,
    quantize_cache: str | None = None,
    prefix_cache: bool | None = None,
    speculate: Speculate = None,
    profile: bool = False,
) -> Callable[[F], F]: ...
def inference(
    function: Any = None,
    /,
    *,
    mode: str | None = None,
    strict: bool = False,
    invariant: bool = False,
    quantize: str | None = None,
    quantize_cache: str | None = None,
    prefix_cache: bool | None = None,
    speculate: Speculate = None,
    profile: bool = False,
) -> Any:
    """Run each call of the function in a scope, with the options of `gs.mode`.

    A generator's scope opens when it is first advanced, and is in force only while its body runs. The
    function's `report` is that of its latest call.
    """
    options = checked_options(mode, strict, invariant, quantize, quantize_cache, prefix_cache, speculate, profile)
    return partial(decorate, options) if function is None else decorate(options, function)


def decorate(options: Options, target: F, swapped: str | None = None) -> F:
    """`swapped` names a module for `gs.swap` within each call's scope."""
    if isinstance(target, staticmethod | classmethod):
        return cast(F, type(target)(decorate(options, target.__func__, swapped)))
    if not callable(target):
        raise TypeError(f'gs.inference decorates a function, not {target!r}; name a mode as mode="eager"')
    if isinstance(target, nn.Module):
        return cast(F, WrappedModel(target, options, swapped))
    return cast(F, wrap_function(target, options, swapped))

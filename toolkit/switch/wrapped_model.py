"""`gs.inference(model)`."""

import inspect
import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import nn

from graphswitch.models.internals import PreTrainedModel

from .calls import switching_scope
from .scopes import Options
from .ways import call_method
from .wrapped_function import ScopeSettings, empty_report, in_scope


class WrappedModel:
    """Stands for a module, and opens a scope around each call of it or of a method that its own class adds."""

    def __init__(self, model: nn.Module, options: Options, swapped: str | None) -> None:
        settings = ScopeSettings(options, swapped, attributes={"report": empty_report(options)})
        call = in_scope(partial(operator.call, model), settings)
        vars(self).update(__wrapped__=model, _scope_settings=settings, _call=call)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, as pipelines ask."""
        return type(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        model = vars(self)["__wrapped__"]
        if name == "report" and not hasattr(model, name):
            return self._scope_settings.attributes["report"]
        if not inspect.ismethod(value := getattr(model, name)):
            return value

        @wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            is_own = name.startswith("generate") or not hasattr(PreTrainedModel, name)
            function = in_scope(partial(_call_method, model, value), self._scope_settings) if is_own else value
            result = function(*args, **kwargs)
            return self if result is model else result  # as `to` and `eval` give

        return method

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._scope_settings
        return WrappedModel, (self.__wrapped__, settings.options, settings.swapped)

    def __repr__(self) -> str:
        return f"gs.inference({self.__wrapped__!r})"


def _call_method(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """If the module holds a transformers model, our stand-ins take that model's calls, so the method is left alone."""
    if (scope := switching_scope()) is None or any(isinstance(part, PreTrainedModel) for part in module.modules()):
        return method(*args, **kwargs)
    return call_method(scope, module, partial(method, *args, **kwargs))

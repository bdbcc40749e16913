"""Reads the arguments of a model's call, whichever way it will run."""

import inspect
from functools import cache
from typing import Any


def named_arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """None if they do not fit the model's `forward`."""
    names = _parameters_of(model.__class__)[: len(args)]
    if len(names) < len(args) or not kwargs.keys().isdisjoint(names):
        return None
    return dict(zip(names, args, strict=True)) | kwargs


def asks_for_something(name: str, value: object) -> bool:
    """False is no request only in a switch that is off by default. `is_causal=False` is one."""
    is_off_by_default = name.startswith(("output_", "return_")) or name == "synced_gpus"
    return value is not None and not (value is False and is_off_by_default)


@cache
def _parameters_of(model_class: Any) -> list[str]:
    """The names of the parameters of `forward` that can be given by position."""
    parameters = list(inspect.signature(model_class.forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]

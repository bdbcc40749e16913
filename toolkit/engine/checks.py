"""Checks of the values that users give. Each error names the field."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral, Real
from typing import Any

LARGEST = 2**40


def integer(name: str, value: Any, low: int, high: int = LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, but is {reprlib.repr(value)}")
    if not low <= int(value) <= high:
        wanted = f"at least {low:,}" if int(value) < low and high == LARGEST else f"from {low:,} to {high:,}"
        raise ValueError(f"{name} must be {wanted}, but is {reprlib.repr(value)}")
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but is {reprlib.repr(value)}")
    given: Any = value
    if not low <= given <= high or math.isnan(given):
        raise ValueError(f"{name} must be from {low:g} to {high:g}, but is {reprlib.repr(value)}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but is {reprlib.repr(value)}")
    return value


def text(name: str, value: Any, longest: int) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, but is {reprlib.repr(value)}")
    if len(value) > longest:
        raise ValueError(f"{name} has {len(value):,} characters, but the limit is {longest:,}")
    return value


def listed(name: str, values: Any, most: int) -> tuple[Any, ...]:
    """None is an empty list."""
    if values is None:
        return ()
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, but is {reprlib.repr(values)}")
    items = tuple(islice(values, most + 1))
    if len(items) > most:
        raise ValueError(f"{name} has more than the limit of {most:,} entries")
    return items


def token_ids(name: str, values: Any, most: int) -> tuple[int, ...]:
    ids = listed(name, values, most)
    if set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) <= LARGEST:  # as nearly always, and far sooner
        return ids
    return tuple(integer(f"an id in {name}", id_, 0) for id_ in ids)


def in_vocabulary(name: str, ids: Iterable[int], vocab: int) -> None:
    if (highest := max(ids, default=0)) >= vocab:
        raise ValueError(f"{name} has the token id {highest:,}, but the model's ids are 0 to {vocab - 1:,}")

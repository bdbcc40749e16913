"""Refuses a JSON schema that would not mean what it seems to. Validators skip every keyword that they do not know."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

_WITH_ONE = """items additionalItems additionalProperties contains propertyNames not if then else unevaluatedItems
unevaluatedProperties"""
_SUBSCHEMAS = {*_WITH_ONE.split(), "allOf", "anyOf", "oneOf", "prefixItems"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_LIMITS = """type enum const required format pattern $ref $dynamicRef minimum maximum exclusiveMinimum exclusiveMaximum
multipleOf minLength maxLength minItems maxItems uniqueItems minContains maxContains minProperties maxProperties
dependencies dependentRequired"""
_CONSTRAINTS = _SUBSCHEMAS | _NAMED_SUBSCHEMAS | set(_LIMITS.split())
_NOTES = """title description default examples example deprecated readOnly writeOnly $schema $id id $comment $anchor
contentEncoding contentMediaType contentSchema discriminator nullable propertyOrdering"""
_KEYWORDS = _CONSTRAINTS | set(_NOTES.split())
_WRAPPERS = ("schema", "json_schema", "parameters", "input_schema", "function")


def check_schema(name: str, schema: Mapping[str, Any]) -> None:
    """An unknown keyword passes only as a note beside a real constraint, as libraries write them."""
    if "x-guidance" in schema:
        raise ValueError(f"{name} has 'x-guidance', whose options cannot be set; leave it out")
    pending, harmless = [schema], set(_KEYWORDS)
    while pending:
        part = pending.pop()
        for key in _WRAPPERS:
            if isinstance(part.get(key), Mapping):
                raise ValueError(f"{name} wraps a schema in {key!r}; give only the schema itself")
        for key in (str(key) for key in part if key not in _KEYWORDS and not str(key).startswith("x-")):
            if key not in harmless and (meant := _meant_by(key)):
                raise ValueError(f"{name} has the unknown keyword {key[:64]!r}; did you mean {meant!r}?")
            if _CONSTRAINTS.isdisjoint(part) or _looks_like_a_schema(part.get(key)):
                raise ValueError(
                    f"{name} has the unknown keyword {key[:64]!r}; list an object's fields in 'properties'"
                )
            harmless.add(key)
        pending += _subschemas(part)


def _meant_by(key: str) -> str | None:
    by_letters = {keyword.lower(): keyword for keyword in _CONSTRAINTS}
    close = get_close_matches(re.sub("[-_ ]", "", key[:64]).lower(), by_letters, 1, cutoff=0.8)
    return by_letters[close[0]] if close else None


def _looks_like_a_schema(value: Any) -> bool:
    return isinstance(value, Mapping) and not _CONSTRAINTS.isdisjoint(value)


def _subschemas(schema: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for key, value in schema.items():
        if key in _NAMED_SUBSCHEMAS and isinstance(value, Mapping):
            children = list(value.values())
        elif key in _SUBSCHEMAS:
            children = value if isinstance(value, list) else [value]
        else:
            continue
        yield from (child for child in children if isinstance(child, Mapping))

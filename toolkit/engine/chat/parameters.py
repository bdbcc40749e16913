"""What a function's JSON schema says about one of its parameters."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]
_MAX_DEPTH = 8
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def keywords_of(schema: Schema) -> set[str]:
    """Those that constrain a value."""
    return set(schema) - _NOTES


def choices_of(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """The schema's alternatives, with references followed. What is not understood counts as `{"not": ...}`."""
    if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
        return [{} if schema is True else {"not": schema}]
    match {name: schema[name] for name in keywords_of(schema)}:
        case {"$ref": str(path), **rest} if not rest:
            section, _, name = path.removeprefix("#/").partition("/")
            known = root.get(section)
            return choices_of(known.get(name) if isinstance(known, Mapping) else None, root, depth + 1)
        case {"anyOf": list(choices), **rest} if not rest:
            # References within a union are followed only once, or a small schema could have millions of alternatives.
            return [each for choice in choices for each in choices_of(choice, root, max(depth + 1, _MAX_DEPTH - 1))]
        case {"type": list(types)}:
            return [{**schema, "type": name} for name in types if isinstance(name, str)]
    return [schema]


def types_of(parameters: Schema, name: str) -> set[str] | None:
    """None if the parameter may be of any type."""
    properties, types = parameters.get("properties"), set()
    for choice in choices_of(properties.get(name, True) if isinstance(properties, Mapping) else True, parameters):
        match choice:
            case {"type": str(one)}:
                types |= {one, "integer"} if one == "number" else {one}
            case {"enum": list(values)}:
                types |= set(map(type_of, values))
            case {"const": value}:
                types.add(type_of(value))
            case _:
                return None
        if choice.get("nullable"):
            types.add("null")
    return types

"""The two ways in which models write a call's arguments. Both are read into the text of a JSON object."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .literals import QUOTES, as_json, escaping, read_members, read_value, to_json, write_value
from .marks import SPACE, WORD, compiled, pattern_of, source_of, tags_of
from .parameters import Schema, type_of, types_of
from .scanner import Emit, Reading, Scanner

Protect = Callable[[str], str]
"""Is applied to each mark that is written, so that its control tokens do not become text as a message's do."""


class Bracketed(NamedTuple):
    """As a JSON object, or `(city="Oslo")`, or `{city:<|"|>Oslo<|"|>}`."""

    open: str = "{"
    close: str = "}"
    assign: str = ":"
    separator: str = ", "
    quote: str = '"'

    @property
    def is_json(self) -> bool:
        return self.open == "{" and self.quote in QUOTES

    def marks(self) -> list[str]:
        return [self.quote]

    def read(self, scanner: Scanner, emit: Emit, parameters: Schema, end: str) -> Reading[None]:
        if self.open != "{" and (yield from scanner.peek(pattern_of("{"))):
            yield from read_value(scanner, emit)
            return
        yield from scanner.expect(pattern_of(self.open))
        yield from read_members(scanner, emit, self.quote, self.assign, self.close)

    def write(self, arguments: Mapping[str, Any], protect: Protect) -> str:
        if self.is_json:
            return as_json(arguments)
        members = (key + self.assign + write_value(value, protect(self.quote)) for key, value in arguments.items())
        return self.open + self.separator.join(members) + self.close


class Tagged(NamedTuple):
    """As `<parameter=city>Oslo</parameter>`. A string has no quotes, so only the schema tells "7" from 7.

    Attributes:
        before_other: as `before_string`, for a value of another type. It differs where the marks name the type.
    """

    before_key: str
    before_string: str
    before_other: str
    after_value: str

    def marks(self) -> list[str]:
        return list(self)

    def read(self, scanner: Scanner, emit: Emit, parameters: Schema, end: str) -> Reading[None]:
        """`end` follows the last argument. A JSON object is read too, which is all that some schemas can be held to."""
        if (yield from scanner.peek(pattern_of("{"))):
            yield from read_value(scanner, emit)
            return
        opening, closing = source_of(self.before_key, after="own"), source_of(tags_of(end)[0], after="own")
        heads = [
            compiled(rf"{opening}(?P<key>[^\n<>]{{1,256}}?){source_of(mark, 'own', 'own')}")
            for mark in (self.before_string, self.before_other)
        ]
        # A value may mention its own closing mark.
        after_value = compiled(f"{source_of(self.after_value, 'own', 'own')}(?P<next>{opening}|{closing})")
        separator = "{"
        while head := (yield from scanner.accept(*heads)):
            emit(f"{separator}{as_json(head['key'])}: ")
            types, separator = types_of(parameters, head["key"]), ", "
            if self.before_other != self.before_string and (types is None or "string" in types):
                types = {"string"} if head.re is heads[0] else None
            if types == {"string"}:
                emit('"')
                yield from scanner.until(after_value, escaping(emit))
                emit('"')
            elif types and "string" not in types and (yield from scanner.peek(pattern_of("["), pattern_of("{"))):
                yield from read_value(scanner, emit)  # whose own strings may hold the closing mark
                yield from scanner.expect(compiled(SPACE + after_value.pattern))
            else:
                pieces: list[str] = []
                yield from scanner.until(after_value, pieces.append)
                emit(_typed("".join(pieces), types))
        yield from scanner.expect(compiled(f"(?P<next>{closing})"))
        if separator == "{":
            emit("{")
        emit("}")

    def write(self, arguments: Mapping[str, Any], protect: Protect) -> str:
        written = []
        for key, value in arguments.items():
            if isinstance(value, str):
                before, text = self.before_string, value
            else:
                before, text = self.before_other, as_json(value)
            before = before.replace(WORD, type_of(value))
            written.append(protect(self.before_key) + key + protect(before) + text + protect(self.after_value))
        return "".join(written)


def _typed(text: str, types: set[str] | None) -> str:
    """The text is a string unless it spells a value of another type that the parameter may have."""
    if (value := to_json(text)) is None:
        return as_json(text)
    try:
        found = type_of(json.loads(value))
    except ValueError:  # an integer with more digits than Python reads
        return as_json(text)
    is_meant = found != "string" and (types is None or found in types or "string" not in types)
    return value if is_meant else as_json(text)

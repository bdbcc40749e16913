"""Values as JSON, as Python's literals or with quotes of a model's own, turned into JSON as they come."""

import ast
import json
from contextlib import suppress
from typing import Any

import regex

from .marks import SPACE, compiled, pattern_of
from .scanner import Emit, Reading, Scanner, Unreadable

QUOTES = '"', "'"
_MAX_DEPTH = 100
_WORD = compiled(rf"{SPACE}(?P<word>[\w.+$-]{{1,1024}}+)")
_NUMBER = regex.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|[^uxU])"


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaping(emit: Emit) -> Emit:
    """For text that goes inside a JSON string."""
    return lambda text: emit(as_json(text)[1:-1])


def read_value(scanner: Scanner, emit: Emit, quote: str = '"', depth: int = 0) -> Reading[None]:
    """`quote` may be a model's own, between which nothing is escaped."""
    if depth > _MAX_DEPTH:
        raise Unreadable
    if (yield from _read_string(scanner, emit, quote)):
        return
    if (yield from scanner.accept(pattern_of("{", after="own"))):
        yield from read_members(scanner, emit, quote, depth=depth)
    elif (yield from scanner.accept(pattern_of("[", after="own"))):
        emit("[")
        is_first = True
        while (yield from has_another(scanner, "]", is_first)):
            emit("" if is_first else ", ")
            yield from read_value(scanner, emit, quote, depth + 1)
            is_first = False
        emit("]")
    else:
        word = (yield from scanner.expect(_WORD))["word"]
        if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
            raise Unreadable
        emit(_CONSTANTS.get(word, word))


def read_members(
    scanner: Scanner, emit: Emit, quote: str, assign: str = ":", close: str = "}", depth: int = 0
) -> Reading[None]:
    """An object, or keyword arguments, after the opening bracket."""
    is_first = True
    while (yield from has_another(scanner, close, is_first)):
        key = yield from read_key(scanner, quote, assign)
        emit(f"{'{' if is_first else ', '}{as_json(key)}: ")
        yield from read_value(scanner, emit, quote, depth + 1)
        is_first = False
    if is_first:
        emit("{")
    emit("}")


def has_another(scanner: Scanner, close: str, is_first: bool) -> Reading[bool]:
    """Takes the comma before the next item, or else the closing bracket."""
    has_comma = is_first or (yield from scanner.accept(pattern_of(",")))
    if (yield from scanner.accept(pattern_of(close, after="own"))):
        return False
    if not has_comma:
        raise Unreadable
    return True


def read_key(scanner: Scanner, quote: str = '"', assign: str = ":") -> Reading[str]:
    pieces: list[str] = []
    if (yield from _read_string(scanner, pieces.append, quote)):
        key: str = json.loads("".join(pieces))
    else:
        key = (yield from scanner.expect(compiled(rf"{SPACE}([^{assign},(){{}}\n]{{1,256}}+)")))[1].strip()
    yield from scanner.expect(pattern_of(assign))
    return key


def _read_string(scanner: Scanner, emit: Emit, own_quote: str) -> Reading[bool]:
    for quote in dict.fromkeys((own_quote, *QUOTES)):
        if (yield from scanner.accept(pattern_of(quote, after="own"))):
            break
    else:
        return False
    emit('"')
    stop = compiled(f"{quote}|{_ESCAPE}" if quote in QUOTES else regex.escape(quote))
    while (found := (yield from scanner.until(stop, escaping(emit)))[0]) != quote:
        emit(_json_escape(found))
    emit('"')
    return True


def _json_escape(escape: str) -> str:
    if escape[1] in 'u"\\/bfnrt':
        return escape
    is_known = escape[1] in "xU'av0\n"  # Python keeps the backslash of any other
    return as_json(ast.literal_eval(f'"{escape}"') if is_known else escape)[1:-1]


def to_json(text: str) -> str | None:
    """None unless the text is one value."""
    scanner, pieces = Scanner(text, has_ended=True), list[str]()
    with suppress(Unreadable):
        for reading in (read_value(scanner, pieces.append), scanner.expect(compiled(r"\s*+\Z"))):
            next(reading, None)
        return "".join(pieces)
    return None


def write_value(value: Any, quote: str) -> str:
    """In JSON, but with a model's own quotes and bare keys if it has such quotes."""
    if quote in QUOTES or not isinstance(value, str | dict | list):
        return as_json(value)
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return "[" + ",".join(write_value(item, quote) for item in value) + "]"
    return "{" + ",".join(f"{key}:{write_value(item, quote)}" for key, item in value.items()) + "}"

"""Marks: the fixed text that a model writes around its reasoning, its answer and its calls."""

import os
from functools import lru_cache
from typing import Literal

import regex

NAME, WORD = "\ue000", "\ue001"
"""In a mark, these stand for the function's name, and for a word that may differ, such as a call's id."""

TAG = regex.compile(r"<[^<>\s]+>|\[[A-Z][A-Z_/ ]*\]|\[/[A-Z_]+\]")
SPACE = r"\s{0,64}+"  # with no bound, a long run of spaces would take quadratic time
NAME_PATTERN = r"[\w.-]{1,128}+"
SLOT = regex.compile(rf"({NAME}|{WORD}|\b\d\b)")  # a lone digit is a call's number
_PIECE = regex.compile(r"(?<=>)(?=\S)|(?<=\S)(?=</)|\w+|\s+|(?s:.)")

Edge = Literal["any", "lines", "own"]
"""The white space that a mark takes from its neighbour: any, any line breaks and its own, or only its own."""


def source_of(mark: str, before: Edge = "any", after: Edge = "any") -> str:
    """A regular expression for the mark, whose inner white space may vary. The first NAME is the group `name`."""
    inner = mark.strip()
    leading = mark[: len(mark) - len(mark.lstrip())]
    trailing = mark[len(leading) + len(inner) :]
    pieces, has_name = [], False
    for piece in _PIECE.findall(inner):
        if piece == NAME:
            pieces.append(NAME_PATTERN if has_name else f"(?P<name>{NAME_PATTERN})")
            has_name = True
        elif piece == WORD:
            pieces.append(r"[\w.:-]{0,128}+")
        elif not piece.strip():
            pieces.append(SPACE)
        else:
            pieces.append(r"\d++" if SLOT.fullmatch(piece) else regex.escape(piece))
    return _edge(leading, before) + "".join(pieces) + _edge(trailing, after)


def _edge(own: str, edge: Edge) -> str:
    if edge == "any":
        return SPACE
    optional = "".join(f"{regex.escape(character)}?+" for character in own)
    return optional + r"\n{0,64}+" if edge == "lines" else optional


@lru_cache(maxsize=1024)
def compiled(source: str) -> regex.Pattern[str]:
    return regex.compile(source)


@lru_cache(maxsize=1024)
def pattern_of(mark: str, before: Edge = "any", after: Edge = "any") -> regex.Pattern[str]:
    return compiled(source_of(mark, before, after))


def common_start(*texts: str) -> str:
    """What all the texts begin with, up to the last whole tag or word."""
    size = len(os.path.commonprefix(texts))  # noqa: RUF071 - these are not paths
    for text in texts:
        for whole in regex.finditer(rf"{TAG.pattern}|\w+", text):
            if whole.start() < size < whole.end():
                size = whole.start()
    return texts[0][:size]


def tags_of(mark: str) -> list[str]:
    """The mark in pieces, of which all but the last end in a tag."""
    return [piece for piece in regex.findall(rf"(?s:.*?)(?:{TAG.pattern})|(?s:.+)", mark) if piece.strip()]

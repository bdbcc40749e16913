"""Reads text that comes a piece at a time. A reader is a generator, which yields whenever it needs more."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]
Pattern = regex.Pattern[str]
Match = regex.Match[str]


class Unreadable(Exception):
    """The text does not go on as its format says."""


class Scanner:
    """What it finds never depends on how the text was cut. A match's group `next` is looked at, and not taken.

    Attributes:
        taken: if it is a list, all that is taken is added to it.
    """

    def __init__(self, text: str = "", has_ended: bool = False) -> None:
        self.taken: list[str] | None = None
        self._text, self._at, self._has_ended = text, 0, has_ended

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._at, self._has_ended = self._text[self._at :] + text, 0, is_last

    def peek(self, *patterns: Pattern) -> Reading[Match | None]:
        """The first of the patterns that matches here."""
        for pattern in patterns:
            while found := pattern.match(self._text, self._at, partial=not self._has_ended):
                if self._is_settled(found):
                    return found
                yield
        return None

    def accept(self, *patterns: Pattern) -> Reading[Match | None]:
        if found := (yield from self.peek(*patterns)):
            self.take(found)
        return found

    def expect(self, *patterns: Pattern) -> Reading[Match]:
        if found := (yield from self.accept(*patterns)):
            return found
        raise Unreadable

    def find(self, patterns: Sequence[Pattern], emit: Emit) -> Reading[Match | None]:
        """Emit the text before the earliest match, or all that is left. The match is not taken."""
        while True:
            matches = (pattern.search(self._text, self._at, partial=not self._has_ended) for pattern in patterns)
            found = min(filter(None, matches), key=lambda match: match.start(), default=None)
            if text := self._take_to(found.start() if found else len(self._text)):
                emit(text)
            if self._has_ended or (found and self._is_settled(found)):
                return found
            yield

    def until(self, pattern: Pattern, emit: Emit) -> Reading[Match]:
        """Emit the text before the pattern, which must come, and take it."""
        if found := (yield from self.find([pattern], emit)):
            self.take(found)
            return found
        raise Unreadable

    def take(self, found: Match) -> None:
        self._take_to(found.start("next") if "next" in found.re.groupindex else found.end())

    def _take_to(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.taken is not None:
            self.taken.append(text)
        return text

    def _is_settled(self, found: Match) -> bool:
        """A match that touches the end may yet grow."""
        return self._has_ended or (not found.partial and found.end() < len(self._text))

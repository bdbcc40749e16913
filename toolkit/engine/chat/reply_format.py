"""How a model writes a turn: its reasoning, its answer, its calls and its end."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .arguments import Bracketed, Protect, Tagged
from .marks import NAME, SLOT, WORD, tags_of


class CallFormat(NamedTuple):
    """Calls are `first`, a call, `between`, a call, and so on, and then `last`. A call is `head`, arguments, `tail`.

    Attributes:
        between: None if the template writes only one call in a turn.
        after_text: stands for `first` after some text, if it differs.
        is_object: each call is one JSON object, whose keys a model may write in any order.
    """

    first: str
    head: str
    arguments: Bracketed | Tagged
    tail: str = ""
    between: str | None = None
    last: str = ""
    after_text: str | None = None
    is_object: bool = False

    @property
    def is_unmarked(self) -> bool:
        """Whether a call looks like text until its name has come."""
        return not self._marks_a_call(self.first)

    def openings_after_text(self, is_text_marked: bool) -> list[str]:
        """With none, a call must begin the reply. An answer with an opening mark must first be closed."""
        openings = [] if self.after_text is None else [self.after_text]
        if self.after_text is None or not is_text_marked:
            openings.append(self.first)
        return [opening for opening in openings if self._marks_a_call(opening)]

    def _marks_a_call(self, opening: str) -> bool:
        return bool(opening.strip("[ \n")) or not (self.is_object or self.head.startswith(NAME))

    @property
    def end_of_arguments(self) -> str:
        return next(iter(tags_of(self.tail + self.last)), "")

    def inner_marks(self) -> list[str]:
        """All but `last`."""
        own = self.first, self.head, self.tail, self.between, self.after_text
        return [mark for mark in (*own, *self.arguments.marks()) if mark]

    def write(self, text: str, calls: Sequence[Mapping[str, Any]], protect: Protect) -> str:
        """A past turn, for a template that would drop its calls."""
        written, before = [text], self.first
        if text:
            before = "\n" + self.first if self.after_text is None else self.after_text
        for index, call in enumerate(calls):
            slots = {NAME: call["function"]["name"], WORD: call["id"]}
            opening, tail = (
                SLOT.sub(lambda slot: slots.get(slot[0], str(index)), protect(mark))  # noqa: B023 - it is used at once
                for mark in (before + self.head, self.tail)
            )
            written.append(opening + self.arguments.write(call["function"]["arguments"], protect) + tail)
            before = self.last + "\n" + self.first if self.between is None else self.between
        return "".join(written) + protect(self.last)


class Reasoning(NamedTuple):
    open: str
    close: str


class ReplyFormat(NamedTuple):
    """The default is plain text.

    Attributes:
        calls: each way in which the model writes them. We write past calls in the first.
        before_text: marks with which the answer may open. The first is the usual one.
        after_text: what comes between the answer and the token that ends the turn.
        end_tokens: those that end the turn, or hand over to a tool.
    """

    reasoning: Reasoning | None = None
    calls: tuple[CallFormat, ...] = ()
    before_text: tuple[str, ...] = ()
    after_text: str = ""
    end_tokens: tuple[str, ...] = ()

    def calls_after_text(self) -> list[tuple[CallFormat, str]]:
        """Each way in which calls may follow text, with its opening."""
        is_marked = any(mark.strip() for mark in self.before_text)
        return [(each, opening) for each in self.calls for opening in each.openings_after_text(is_marked)]

    def marks(self) -> list[str]:
        of_calls = (mark for each in self.calls for mark in (*each.inner_marks(), each.last))
        return [*(self.reasoning or ()), *of_calls, *self.before_text, self.after_text]

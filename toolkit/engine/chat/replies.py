"""Takes a model's reasoning and tool calls apart from its text, as they come."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from graphswitch.engine.delivery.results import Piece

from .literals import has_another, read_key, read_value, to_json
from .marks import SPACE, compiled, pattern_of, source_of, tags_of
from .reply_format import CallFormat, ReplyFormat
from .scanner import Emit, Match, Pattern, Reading, Scanner, Unreadable
from .tools import Tools

_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_SPARE_KEYS = "id", "type", "tool_call_id"


@dataclass
class Reply:
    """An assistant's turn, or the next part of one.

    Attributes:
        tool_calls: in OpenAI's form, with the arguments as JSON text. Each comes whole, once it has ended.
        finish_reason: "stop", "length", "cancelled" or "tool_calls", once the turn has ended.
        piece: for a part, the tokens that it came from.
        tool_call_deltas: for a part, the calls as they are written, as in OpenAI's stream. The arguments of a call
            that breaks off never become valid JSON.
    """

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    piece: Piece | None = field(default=None, repr=False, compare=False)
    tool_call_deltas: list[dict[str, Any]] = field(default_factory=list, repr=False, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """To add to the conversation."""
        more = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        content = self.content or (None if self.tool_calls else "")
        return {"role": "assistant", "content": content} | {name: value for name, value in more.items() if value}


@dataclass
class _Call:
    """One that is being read."""

    name: str | None = None
    arguments: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")
    index: int | None = None  # among the calls that have had a delta
    sent: int = 0  # pieces of the arguments


class ReplyReader:
    """A call that is cut short, or cannot be read, is given as text, so that nothing is lost.

    Args:
        in_reasoning: whether the prompt has opened the reasoning, or None if the model may yet do so.
    """

    def __init__(self, form: ReplyFormat, tools: Tools, in_reasoning: bool | None) -> None:
        self.whole, self._form, self._tools = Reply(), form, tools
        self._functions = {function["name"]: function for function in tools.callable}
        self._scanner, self._part, self._begun_calls = Scanner(), Reply(), 0
        self._reading = self._turn(in_reasoning)

    def read(self, piece: Piece) -> Reply:
        part = self._part = Reply(piece=piece)
        self._scanner.feed(piece.text, is_last=piece.finish_reason is not None)
        next(self._reading, None)
        self.whole.content += part.content
        self.whole.reasoning += part.reasoning
        has_called = piece.finish_reason == "stop" and self.whole.tool_calls
        part.finish_reason = self.whole.finish_reason = "tool_calls" if has_called else piece.finish_reason
        return part

    def _add_text(self, text: str) -> None:
        self._part.content += text

    def _add_reasoning(self, text: str) -> None:
        self._part.reasoning += text

    def _turn(self, in_reasoning: bool | None) -> Reading[None]:
        scanner, form = self._scanner, self._form
        yield from self._reasoning(in_reasoning)
        at_start = {_opening(each, each.first): each for each in form.calls}
        later = {_opening(each, mark): each for each, mark in form.calls_after_text()}
        before_text = [pattern_of(mark, "own", "own") for mark in form.before_text]
        ending: list[Pattern] = []
        if form.after_text:
            ending.append(
                compiled(source_of(form.after_text, "own", "lines" if form.after_text.strip() else "own") + r"\Z")
            )
        opened = yield from scanner.accept(*before_text)
        if not (opened and opened[0].strip()) and (found := (yield from scanner.peek(*at_start))):
            yield from self._calls(at_start[found.re], found)
        while found := (yield from scanner.find([*later, *ending], self._add_text)):
            if found.re not in later:
                return
            yield from self._calls(later[found.re], found)

    def _reasoning(self, is_open: bool | None) -> Reading[None]:
        """It comes first or not at all, so an answer may mention its marks."""
        if self._form.reasoning is None:
            return
        opening, closing = self._form.reasoning
        if is_open is None:
            is_open = bool((yield from self._scanner.accept(pattern_of(opening, after="lines"))))
        else:
            yield from self._scanner.accept(pattern_of("", "own", "lines"))
        if is_open:
            yield from self._scanner.find([pattern_of(closing, "lines", "lines")], self._add_reasoning)
        yield from self._scanner.accept(pattern_of(closing, "lines", "lines"))

    def _calls(self, form: CallFormat, opening: Match) -> Reading[None]:
        scanner = self._scanner
        others = [] if form.between is None else [_opening(form, form.between)]
        if form.is_object:
            others.append(compiled(rf"{SPACE}[,;]?+{SPACE}(?P<next>\{{)"))
        found: Match | None = opening
        while found:
            taken: list[str] = []
            scanner.taken = taken
            scanner.take(found)
            try:
                yield from self._call(form, found)
            except Unreadable:
                self._add_text("".join(taken))
                return
            finally:
                scanner.taken = None
            yield from self._skip("" if form.is_object else form.tail)
            found = yield from scanner.peek(*others)
        yield from self._skip("]" if form.is_object else "")
        yield from self._skip(form.last.lstrip("] \n") if form.is_object else form.last)
        yield from scanner.accept(compiled(SPACE))

    def _skip(self, mark: str) -> Reading[None]:
        """As much of it as is there, since the turn may end at any of its tags."""
        for tag in tags_of(mark):
            yield from self._scanner.accept(pattern_of(tag, after="own"))

    def _call(self, form: CallFormat, opening: Match) -> Reading[None]:
        call = _Call()

        def emit(text: str) -> None:
            call.arguments.append(text)
            self._send(call, held=text == "}")

        if form.is_object:
            yield from self._object(form, call, emit)
        else:
            self._name(form, call, opening["name"])
            parameters = self._functions.get(opening["name"], {}).get("parameters") or {}
            yield from form.arguments.read(self._scanner, emit, parameters, form.end_of_arguments)
        self._send(call, held=False)
        if call.index is not None:
            function = {"name": call.name, "arguments": "".join(call.arguments)}
            self._part.tool_calls.append({"id": call.id, "type": "function", "function": function})
            self.whole.tool_calls.append(self._part.tool_calls[-1])

    def _object(self, form: CallFormat, call: _Call, emit: Emit) -> Reading[None]:
        scanner, is_first = self._scanner, True
        yield from scanner.expect(pattern_of("{"))
        while (yield from has_another(scanner, "}", is_first)):
            key = yield from read_key(scanner)
            is_first = False
            is_arguments = key in _ARGUMENT_KEYS and not call.arguments
            if is_arguments and (yield from scanner.peek(pattern_of("{"))):
                yield from read_value(scanner, emit)
                continue
            if not (is_arguments or key in _SPARE_KEYS or (key in _NAME_KEYS and call.name is None)):
                raise Unreadable
            pieces: list[str] = []
            yield from read_value(scanner, pieces.append)
            if key in _SPARE_KEYS:
                continue
            if not pieces[0].startswith('"'):
                raise Unreadable
            text = json.loads("".join(pieces))
            if not is_arguments:
                self._name(form, call, text)
            elif (arguments := to_json(text) or "").startswith("{"):  # they have been written as one string
                call.arguments += [arguments[:-1], "}"]
            else:
                raise Unreadable
        if call.name is None or (form.is_unmarked and not call.arguments):
            raise Unreadable
        call.arguments = call.arguments or ["{}"]

    def _name(self, form: CallFormat, call: _Call, name: str) -> None:
        """Where no mark says that a call is meant, only a known name does."""
        if not name or (name not in self._functions and form.is_unmarked):
            raise Unreadable
        call.name = name

    def _send(self, call: _Call, held: bool) -> None:
        """Add a delta. With `held`, the last piece waits, since it may be the brace that would make the JSON whole."""
        if call.name is None or (self.whole.tool_calls and not self._tools.is_parallel):
            return
        end, deltas = len(call.arguments) - held, self._part.tool_call_deltas
        text, call.sent = "".join(call.arguments[call.sent : end]), end
        if call.index is None:
            call.index, self._begun_calls = self._begun_calls, self._begun_calls + 1
            function = {"name": call.name, "arguments": text}
            deltas.append({"index": call.index, "id": call.id, "type": "function", "function": function})
        elif deltas and deltas[-1]["index"] == call.index:
            deltas[-1]["function"]["arguments"] += text
        elif text:
            deltas.append({"index": call.index, "function": {"arguments": text}})


def _opening(form: CallFormat, mark: str) -> Pattern:
    """From that mark up to the arguments, or up to the object, which may be in a list."""
    if form.is_object:
        return compiled(source_of(mark.rstrip("[ \n"), "lines") + rf"\[?+{SPACE}(?P<next>\{{)")
    return pattern_of(mark + form.head, "lines")

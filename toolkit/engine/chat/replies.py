"""Takes a model's reasoning and tool calls apart from its text, as they come."""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphswitch.engine.delivery.results import Piece

from .tools import Tools

REASONING_FIELDS = ("reasoning_content", "thinking")


@dataclass
class Reply:
    """An assistant's turn, or the next part of one.

    Attributes:
        tool_calls: in OpenAI's form, with the arguments as JSON text. Each comes whole.
        finish_reason: "stop", "length", "cancelled" or "tool_calls", once the turn has ended.
        piece: for a part, the tokens that it came from.
    """

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    piece: Piece | None = field(default=None, repr=False, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """To add to the conversation."""
        more = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        content = self.content or (None if self.tool_calls else "")
        return {"role": "assistant", "content": content} | {name: value for name, value in more.items() if value}


class ReplyReader:
    """`parser` is transformers' response parser, or None for plain text. Required calls are lines of JSON in the text.

    A call that is cut short, or cannot be read, is given as text, so that nothing is lost.
    """

    def __init__(self, parser: Any, tools: Tools) -> None:
        self.whole, self._parser, self._tools = Reply(), parser, tools
        self._call_text = ""  # the text of a tool call that has not ended yet
        self._strips_leading_space = False  # after reasoning or a call, until the answer begins

    def read(self, piece: Piece) -> Reply:
        part, is_last = Reply(piece=piece), piece.finish_reason is not None
        if self._parser is None:
            self._add_text(part, piece.text)
        else:
            self._parse(part, piece.text, is_last)
        if is_last and self._call_text:
            is_call = self._tools.is_required and self._add_call(part, self._call_text)
            if not is_call:
                part.content += self._call_text
        self.whole.content += part.content
        self.whole.reasoning += part.reasoning
        has_called = piece.finish_reason == "stop" and self.whole.tool_calls
        part.finish_reason = self.whole.finish_reason = "tool_calls" if has_called else piece.finish_reason
        return part

    def _parse(self, part: Reply, text: str, is_last: bool) -> None:
        try:
            self._add_events(part, self._parser.feed(text))
            text = ""
            if is_last:
                _, events = self._parser.finalize()
                self._add_events(part, events)
        except (ValueError, TypeError, KeyError, RecursionError, SyntaxError):  # each format raises its own
            part.content += self._call_text + text
            self._parser, self._call_text = None, ""

    def _add_events(self, part: Reply, events: Iterable[Mapping[str, Any]]) -> None:
        for event in events:
            name, text = event["field"], event.get("text", "")
            if name in REASONING_FIELDS:
                part.reasoning += text if self.whole.reasoning or part.reasoning else text.lstrip()
                self._strips_leading_space = True
            elif name != "tool_calls":
                self._add_text(part, text)
            elif event["type"] != "region_close":
                self._call_text += text
            else:
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                are_valid = [self._add_call(part, call) for call in calls]
                if not all(are_valid):
                    part.content += self._call_text
                self._call_text, self._strips_leading_space = "", True

    def _add_text(self, part: Reply, text: str) -> None:
        if self._strips_leading_space:
            text = text.lstrip()
            self._strips_leading_space = not text
        if not self._tools.is_required:
            part.content += text
            return
        *lines, self._call_text = (self._call_text + text).split("\n")
        for line in lines:
            if not self._add_call(part, line):
                part.content += line

    def _add_call(self, part: Reply, call: Any) -> bool:
        """Returns whether `call`, a dict or its JSON, is a valid call."""
        try:
            call = json.loads(call) if isinstance(call, str) else call
        except (ValueError, RecursionError):
            return False
        match call:
            case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
                given = function.get("arguments", function.get("parameters", {}))
                arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            case _:
                return False
        if self._tools.is_parallel or not self.whole.tool_calls:
            tool_call = {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            part.tool_calls.append(tool_call)
            self.whole.tool_calls.append(tool_call)
        return True

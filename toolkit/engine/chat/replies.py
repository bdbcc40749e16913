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
        self._unread = ""  # of a call
        self._trims = False  # the white space between the reasoning and the answer

    def read(self, piece: Piece) -> Reply:
        part, is_last = Reply(piece=piece), piece.finish_reason is not None
        if self._parser is None:
            self._add_text(part, piece.text)
        else:
            self._parse(part, piece.text, is_last)
        if is_last and self._unread and not (self._tools.is_required and self._add_call(part, self._unread)):
            part.content += self._unread
        whole = self.whole
        whole.content, whole.reasoning = whole.content + part.content, whole.reasoning + part.reasoning
        has_called = piece.finish_reason == "stop" and whole.tool_calls
        part.finish_reason = whole.finish_reason = "tool_calls" if has_called else piece.finish_reason
        return part

    def _parse(self, part: Reply, text: str, is_last: bool) -> None:
        try:
            self._follow(part, self._parser.feed(text))
            text = ""
            self._follow(part, self._parser.finalize()[1] if is_last else ())
        except (ValueError, TypeError, KeyError, RecursionError, SyntaxError):  # its parsers each have their own
            part.content += self._unread + text
            self._parser, self._unread = None, ""

    def _follow(self, part: Reply, events: Iterable[Mapping[str, Any]]) -> None:
        for event in events:
            name, text = event["field"], event.get("text", "")
            if name in REASONING_FIELDS:
                part.reasoning += text if self.whole.reasoning or part.reasoning else text.lstrip()
                self._trims = True
            elif name != "tool_calls":
                self._add_text(part, text)
            elif event["type"] != "region_close":
                self._unread += text
            else:
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                is_read = all([self._add_call(part, call) for call in calls])  # noqa: C419 - each is added
                part.content, self._unread, self._trims = part.content + self._unread * (not is_read), "", True

    def _add_text(self, part: Reply, text: str) -> None:
        text = text.lstrip() if self._trims else text
        self._trims = self._trims and not text
        if not self._tools.is_required:
            part.content += text
            return
        *lines, self._unread = (self._unread + text).split("\n")
        part.content += "".join(line for line in lines if not self._add_call(part, line))

    def _add_call(self, part: Reply, call: Any) -> bool:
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
            made = {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            part.tool_calls.append(made)
            self.whole.tool_calls.append(made)
        return True

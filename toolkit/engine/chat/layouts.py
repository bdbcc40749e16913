"""The ways to lay a conversation out for a template, and the check that a layout loses nothing."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from .arguments import Protect
from .literals import as_json
from .messages import Message, joined, text_part
from .reply_format import CallFormat

Tool = Mapping[str, Any]
_MARKER = re.compile(r"probe\d+ofchat")
_SHORT_ID = 9  # characters, as Mistral's templates demand


class Layout(NamedTuple):
    """The default hands everything to the template as it is, with each content as a string.

    Attributes:
        parts: which contents are lists of parts.
        tools: where they go: to the template, into the `tools` of a system message, or into its text.
        calls: how past ones go: as they are, one to a message, after a message with their text, or as text.
        empty_fields: what is given even if there is none, for a template that would fail without it.
        merges: system messages become the user's, and neighbours of one role become one message.
    """

    parts: Literal["none", "with images", "all"] = "none"
    tools: Literal["template", "message", "text"] = "template"
    calls: Literal["template", "singly", "apart", "text"] = "template"
    results_as_text: bool = False
    short_ids: bool = False
    string_arguments: bool = False
    empty_fields: tuple[str, ...] = ()
    merges: bool = False


def lay_out(
    layout: Layout, messages: Sequence[Message], tools: Sequence[Tool], form: CallFormat, protect: Protect
) -> tuple[list[Message], list[Tool] | None]:
    """The messages and the tools for the template."""
    result = list(messages)
    if layout.short_ids:
        result = list(map(_with_short_ids, result))
    if layout.calls == "text":
        result = [_with_calls_as_text(message, form, protect) for message in result]
    elif layout.calls != "template":
        result = _calls_apart(result, is_singly=layout.calls == "singly", splits_text=layout.calls == "apart")
    if layout.string_arguments:
        result = list(map(_with_string_arguments, result))
    if layout.results_as_text:
        result = _with_results_as_text(result, protect)
    if tools and layout.tools != "template":
        system = result.pop(0) if result[0]["role"] == "system" else {"role": "system", "content": []}
        if layout.tools == "message":
            result.insert(0, system | {"tools": as_json([tool["function"] for tool in tools])})
        else:
            result.insert(0, system | {"content": joined([*system["content"], _instructions(tools, protect)])})
        tools = ()
    if layout.merges:
        result = _merged(result)
    if "reasoning_content" in layout.empty_fields:
        result = [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in result]
    given_tools = list(tools) if tools or "tools" in layout.empty_fields else None
    return [_with_parts(message, layout) for message in result], given_tools


def _with_parts(message: Message, layout: Layout) -> Message:
    parts = message["content"]
    if layout.parts == "all" or any(part["type"] != "text" for part in parts):
        return message
    return message | {"content": "\n".join(part["text"] for part in parts)}


def _with_short_ids(message: Message) -> Message:
    def short(id_: str) -> str:
        is_short = len(id_) == _SHORT_ID and id_.isalnum()
        return id_ if is_short else hashlib.sha256(id_.encode(errors="replace")).hexdigest()[:_SHORT_ID]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id", ""))} if message["role"] == "tool" else message


def _with_string_arguments(message: Message) -> Message:
    def changed(call: Message) -> Message:
        return call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}

    return message | {"tool_calls": list(map(changed, message["tool_calls"]))} if "tool_calls" in message else message


def _with_calls_as_text(message: Message, form: CallFormat, protect: Protect) -> Message:
    if "tool_calls" not in message:
        return message
    text = "\n".join(part["text"] for part in message["content"] if "text" in part)
    images = [part for part in message["content"] if "text" not in part]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": [*images, text_part(form.write(text, message["tool_calls"], protect))]}


def _calls_apart(messages: Sequence[Message], is_singly: bool, splits_text: bool) -> list[Message]:
    """A call that gets a message of its own is followed by its result."""
    result: list[Message] = []
    waiting: list[Message] = []  # calls whose results are still to come
    empty = {"role": "assistant", "content": [text_part("")]}
    for message in messages:
        if message["role"] != "tool":
            result += [empty | {"tool_calls": [call]} for call in waiting]
            waiting = []
        if "tool_calls" not in message:
            if waiting:
                ids = [call["id"] for call in waiting]
                index = ids.index(message["tool_call_id"]) if message.get("tool_call_id") in ids else 0
                result.append(empty | {"tool_calls": [waiting.pop(index)]})
            result.append(message)
            continue
        text = {name: value for name, value in message.items() if name != "tool_calls"}
        has_text = any(part.get("text") != "" for part in message["content"])
        if len(message["tool_calls"]) > 1 and is_singly:
            if has_text:
                result.append(text)
            waiting = list(message["tool_calls"])
        elif has_text and (splits_text or is_singly):
            result += [text, empty | {"tool_calls": message["tool_calls"]}]
        else:
            result.append(message)
    return result + [empty | {"tool_calls": [call]} for call in waiting]


def _with_results_as_text(messages: Sequence[Message], protect: Protect) -> list[Message]:
    opening, closing = text_part(protect("<tool_response>")), text_part(protect("</tool_response>"))
    result: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            parts = [part for message in run for part in (opening, *message["content"], closing)]
            result.append({"role": "user", "content": joined(parts)})
        else:
            result += run
    return result


def _instructions(tools: Sequence[Tool], protect: Protect) -> Message:
    listing = "\n".join(map(as_json, tools))
    example = protect('<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>')
    return text_part(f"You may call these functions:\n<tools>\n{listing}\n</tools>\nTo call one, write:\n{example}")


def _merged(messages: Sequence[Message]) -> list[Message]:
    result = []
    for role, run in groupby(messages, lambda message: "user" if message["role"] == "system" else message["role"]):
        first, *others = run
        parts = [part for message in (first, *others) for part in message["content"]]
        result.append(first | {"role": role, "content": joined(parts)})
    return result


def lost_by(
    render: Callable[[Sequence[Message], Sequence[Tool]], str], messages: Sequence[Message], tools: Sequence[Tool]
) -> str | None:
    """Templates skip what they do not know. So a copy is rendered that has a marker for each piece of text."""
    markers: dict[str, str] = {}

    def marker(what: str) -> str:
        name = f"probe{len(markers)}ofchat"
        markers[name] = what
        return name

    def marked_call(call: Message, what: str) -> Message:
        arguments = {marker(what): marker(what)} if call["function"]["arguments"] else {}
        return call | {"function": {"name": marker(what), "arguments": arguments}}

    probes = []
    for index, message in enumerate(messages):
        what = f"messages[{index}], whose role is {message['role']}"
        parts = [part | {"text": marker(what)} if part.get("text", "").strip() else part for part in message["content"]]
        probes.append(message | {"content": parts})
        if "tool_calls" in message:
            probes[-1]["tool_calls"] = [marked_call(c, f"messages[{index}].tool_calls") for c in message["tool_calls"]]
    tool_probes = [{**tool, "function": {**tool["function"], "name": marker("the tools")}} for tool in tools]
    try:
        text = render(probes, tool_probes)
    except ValueError as error:
        return str(error)
    kept = set(_MARKER.findall(text))
    lost = next((what for name, what in markers.items() if name not in kept), None)
    if lost is None and re.search(r"""['"]text['"]: ?['"]probe\d+ofchat""", text):  # it has printed the list itself
        lost = "a content's parts"
    return None if lost is None else f"the chat template has no place for {lost}"

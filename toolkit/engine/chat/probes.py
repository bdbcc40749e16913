"""The conversations that a template is tried on. Each piece of text in them occurs nowhere else."""

from collections.abc import Callable
from typing import Any

from .messages import Message, text_part

Render = Callable[..., str]
"""Of messages, tools, and options of `apply_chat_template`."""

REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
ASKED, ASKED_AGAIN, THOUGHT, ANSWER, RESULT = "Zqasked", "Zqagain", "Zqthought", "Zqanswer", "Zqresult"
NAMES, IDS = ("zqfirst", "zqsecond"), ("zqid00001", "zqid00002")
KEYS, VALUES = ("zqka", "zqkb", "zqkc"), ("zqva", 7654321, "zqvc")
ARGUMENTS = dict(zip(KEYS, VALUES, strict=True))
NESTED = {KEYS[0]: "two\nlines", "zqkd": {"list": [1.5, "one", {"key": True}]}}

_TYPES = {KEYS[0]: "string", KEYS[1]: "integer", KEYS[2]: "string"}
_PROPERTIES: dict[str, Any] = {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [KEYS[0]]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A function.", "parameters": _PARAMETERS}}
    for name in NAMES
]


def said(role: str, text: str, **more: Any) -> Message:
    return {"role": role, "content": [text_part(text)], **more}


def turn(text: str, *arguments: dict[str, Any], thought: str | None = None) -> Message:
    """The assistant's, with a call for each of the arguments."""
    more: dict[str, Any] = {} if thought is None else dict.fromkeys(REASONING_FIELDS, thought)
    if arguments:
        more["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": given}}
            for id_, name, given in zip(IDS, NAMES, arguments, strict=False)
        ]
    return said("assistant", text, **more)


def _with_long_ids(message: Message) -> Message:
    return message | {"tool_calls": [call | {"id": f"call_{call['id']}"} for call in message["tool_calls"]]}


QUESTION = said("user", ASKED)
CONVERSATION = [QUESTION, turn(ANSWER), said("user", ASKED_AGAIN)]
WITH_CALLS = [
    QUESTION,
    _with_long_ids(turn("", ARGUMENTS, ARGUMENTS)),
    *(said("tool", RESULT, tool_call_id=f"call_{id_}") for id_ in IDS),
]

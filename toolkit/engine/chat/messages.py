"""A conversation in OpenAI's form, checked, and put as chat templates take it."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from graphswitch.engine import checks

from .images import MAX_IMAGES, check_url

MAX_MESSAGES = 8192
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content")
# Client libraries add these to a reply, or they are for a hosted service's cache. None could reach a prompt.
_SPARE_FIELDS = ("parsed", "annotations", "provider_specific_fields", "cache_control")

Message = dict[str, Any]


def read_messages(messages: Any) -> tuple[list[Message], list[Any]]:
    """The messages, and their undecoded images. Each content becomes a list of parts, with a placeholder per image."""
    images: list[Any] = []
    if not (messages := checks.listed("messages", messages, MAX_MESSAGES)):
        raise ValueError("messages is empty; give at least one")
    return [_message(f"messages[{index}]", message, images) for index, message in enumerate(messages)], images


def _message(where: str, message: Any, images: list[Any]) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise ValueError(f"{where} needs a role, which is one of {', '.join(_ROLES)}")
    given = {name: value for name, value in message.items() if value is not None and (value != [] or name == "content")}
    if "reasoning" in given:  # vLLM's name
        given.setdefault("reasoning_content", given.pop("reasoning"))
    if unknown := sorted(given.keys() - {"role", "content", "tool_calls", *_TEXT_FIELDS, *_SPARE_FIELDS}):
        raise ValueError(f"{where}.{unknown[0][:64]} is not supported")
    if "content" not in given and role != "assistant":
        raise ValueError(f"{where} has no content")
    content = given.get("content", "")
    parts = checks.listed(
        f"{where}.content", [text_part(content)] if isinstance(content, str) else content, MAX_MESSAGES
    )
    result: Message = {
        "role": _ROLES[role],
        "content": joined([_part(f"{where}.content", part, images) for part in parts]),
    }
    for name in _TEXT_FIELDS:
        if name in given:
            result[name] = checks.text(f"{where}.{name}", given[name], checks.LARGEST)
    if calls := checks.listed(f"{where}.tool_calls", given.get("tool_calls"), MAX_MESSAGES):
        result["tool_calls"] = [_call(where, call) for call in calls]
    return result


def joined(parts: Sequence[Message]) -> list[Message]:
    """Neighbouring texts become lines of one, so that every template reads them alike."""
    result: list[Message] = []
    for kind, run in groupby(parts, lambda part: part["type"]):
        if kind == "text":
            result.append(text_part("\n".join(part["text"] for part in run)))
        else:
            result += run
    return result


def _part(where: str, part: Any, images: list[Any]) -> Message:
    match part:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "image_url", "image_url": {"url": str(), "detail": "low"}}:
            raise ValueError(f"{where}: an image's detail cannot be low; send a smaller image")
        case {"type": "image_url" | "image"} if len(images) == MAX_IMAGES:
            raise ValueError(f"a conversation may have at most {MAX_IMAGES} images")
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            check_url(where, url)
            images.append(url)
        case {"type": "image", "image": image} if hasattr(image, "convert"):
            images.append(image)
        case _:
            raise ValueError(f"{where} may have parts of the types text and image_url, but has {reprlib.repr(part)}")
    return {"type": "image"}


def _call(where: str, call: Any) -> Message:
    """Templates take the arguments as a dict."""
    match call:
        case {"function": {"name": str(name), "arguments": str() | dict() as arguments}}:
            try:
                arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
            except (ValueError, RecursionError):
                raise ValueError(f"{where}.tool_calls has arguments that are not JSON") from None
            if not isinstance(arguments, dict):
                raise ValueError(f"{where}.tool_calls has arguments that are not a JSON object")
            return {
                "id": str(call.get("id", "")),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
    raise ValueError(f"each of {where}.tool_calls needs a function with a name and arguments")


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}

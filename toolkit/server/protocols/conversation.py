"""The one form of a request for a reply. Its messages and tools are the engine's, as in Chat Completions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from graphswitch.engine.chat.messages import text_part

from .fields import Json, Sampling


@dataclass
class Conversation:
    """The fields are named as `Engine.chat` and `SamplingParams` name them.

    Attributes:
        constraint: what the answer must be, as arguments of `SamplingParams`.
        logprobs: the number of alternatives for each token, or None for no log-probabilities.
        thinks: whether the model is to reason, or None to leave that to its template.
    """

    sampling: Sampling
    messages: list[Json]
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = field(default_factory=dict)
    max_new_tokens: int | None = None
    stop: str | Sequence[str] = ()
    constraint: Json = field(default_factory=dict)
    n: int = 1
    logprobs: int | None = None
    reasoning_effort: str | None = None
    thinks: bool | None = None
    max_reasoning_tokens: int | None = None

    @property
    def has_images(self) -> bool:
        contents = (message.get("content") for message in self.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(isinstance(part, dict) and "image_url" in part for part in parts)


class Part(Protocol):
    def part(self) -> Json: ...


def parts_of(content: str | Sequence[Part]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else [each.part() for each in content]


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(id_: str, name: str, arguments: str | Json) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str | None, parameters: Json | None, is_strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": is_strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def add_to_reply(
    messages: list[Json], reasoning: str = "", parts: Sequence[Json] = (), call: Json | None = None
) -> None:
    """Other protocols have an assistant's turn in pieces. They make one message, as long as nothing comes between."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    reply = messages[-1]
    reply["content"] += parts
    if reasoning:
        reply["reasoning_content"] = reply.get("reasoning_content", "") + reasoning
    if call is not None:
        reply.setdefault("tool_calls", []).append(call)

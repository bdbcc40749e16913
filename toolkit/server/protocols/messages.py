"""The answer of Anthropic's Messages API."""

import json
import secrets
from collections.abc import AsyncIterator, Iterator

from graphswitch.engine.chat.turn import ChatStream
from graphswitch.server.errors import ApiError

from .blocks import Block, Blocks, Event
from .fields import Json
from .messages_input import MessagesBody
from .writer import Writer, named_event

_SIGNATURE = "graphswitch"  # clients send thinking back only if it has one


class MessagesWriter(Writer):
    """A call is streamed only once it is whole, since a client would run whatever part of it had come."""

    keep_alive = named_event({"type": "ping"})

    def __init__(self, body: MessagesBody, stream: ChatStream, prompt_tokens: int) -> None:
        self.jobs, self._stream, self._max_tokens = [stream.job], stream, body.max_tokens
        self._blocks, self._index = Blocks(), 0
        self._begun: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": body.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": 0},
        }

    def whole(self) -> Json:
        self._blocks.read_all(self._stream)
        content = [_content_of(block) for block in self._blocks.kept]
        return self._begun | self._ending() | {"content": content, "usage": self._usage()}

    def start(self) -> bytes:
        return named_event({"type": "message_start", "message": self._begun})

    def streams(self) -> list[AsyncIterator[bytes]]:
        return [self._events()]

    def end(self) -> bytes:
        delta = named_event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        return delta + named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return named_event(error.for_anthropic())

    async def _events(self) -> AsyncIterator[bytes]:
        async for part in self._stream:
            yield b"".join(data for event in self._blocks.read(part) for data in self._translated(event))

    def _translated(self, event: Event) -> Iterator[bytes]:
        block = event.block
        if block.kind == "call":
            if event.kind != "end" or not block.is_whole:
                return
            yield self._event("start", content_block=_content_of(block) | {"input": {}})
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": block.text})
        elif event.kind == "begin":
            empty = {"signature": ""} if block.kind == "reasoning" else {}
            yield self._event("start", content_block=_content_of(block) | empty)
        elif event.kind == "delta":
            name = "text" if block.kind == "text" else "thinking"
            yield self._event("delta", delta={"type": f"{name}_delta", name: event.text})
        elif block.kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        if event.kind == "end":
            yield self._event("stop")
            self._index += 1

    def _event(self, kind: str, **fields: Json) -> bytes:
        return named_event({"type": f"content_block_{kind}", "index": self._index, **fields})

    def _ending(self) -> Json:
        result = self.jobs[0].result()
        if self._blocks.finish_reason == "tool_calls":
            reason = "tool_use"
        elif self._blocks.finish_reason == "length":
            reason = "max_tokens" if len(result.token_ids) == self._max_tokens else "model_context_window_exceeded"
        else:
            reason = "end_turn" if result.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": result.stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        """Here, the cached tokens are not among the input's."""
        prompt, cached, new = self.usage()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": new,
        }


def _content_of(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}

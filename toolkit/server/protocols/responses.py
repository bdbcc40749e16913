"""The answer of OpenAI's Responses API."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import count

from graphswitch.engine.chat.turn import ChatStream
from graphswitch.server.errors import ApiError

from .blocks import Block, Blocks, Event
from .fields import Json
from .responses_input import ResponsesBody
from .scores import ScoredToken, TokenBytes, for_chat
from .writer import Writer, named_event

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "model",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
    "background",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_DELTAS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def response_of(item_id: str) -> str:
    """The id of the response that has that item."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponsesWriter(Writer):
    """`keep` is given the finished response before the client is."""

    def __init__(
        self, body: ResponsesBody, stream: ChatStream, token_bytes: TokenBytes | None, keep: Callable[[Json], None]
    ) -> None:
        self.jobs, self._stream, self._token_bytes, self._keep = [stream.job], stream, token_bytes, keep
        self._key, self._blocks, self._numbers = secrets.token_hex(16), Blocks(), count()
        self._begun: Json = body.model_dump(include=_ECHOED, by_alias=True) | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "completed_at")),
        }

    def whole(self) -> Json:
        self._blocks.read_all(self._stream)
        return self._finished()

    def start(self) -> bytes:
        return self._event("created", response=self._begun) + self._event("in_progress", response=self._begun)

    def streams(self) -> list[AsyncIterator[bytes]]:
        return [self._events()]

    def end(self) -> bytes:
        response = self._finished()
        return self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> bytes:
        details = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        failed = self._event("failed", response=self._begun | {"status": "failed", "error": details})
        # OpenAI's package raises only for an event that has an `error`.
        event = {"type": "error", "sequence_number": next(self._numbers), "param": error.param}
        return failed + named_event(event | details | error.for_openai())

    async def _events(self) -> AsyncIterator[bytes]:
        async for part in self._stream:
            yield b"".join(data for event in self._blocks.read(part) for data in self._translated(event))

    def _translated(self, event: Event) -> Iterator[bytes]:
        block, name = event.block, _DELTAS[event.block.kind]
        place: Json = {"item_id": self._id_of(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        if event.kind == "begin":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, has_ended=False))
            if block.kind != "call":
                yield self._event("content_part.added", **place, part=self._part(block))
            return
        scores = {"logprobs": self._logprobs(event.tokens if event.kind == "delta" else block.tokens)}
        more = scores if block.kind == "text" else {}
        if event.kind == "delta":
            yield self._event(f"{name}.delta", **place, delta=event.text, **more)
            return
        if block.kind != "call":
            yield self._event(f"{name}.done", **place, text=block.text, **more)
            yield self._event("content_part.done", **place, part=self._part(block))
        elif block.is_whole:
            yield self._event(f"{name}.done", **place, arguments=block.text, name=block.name)
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _finished(self) -> Json:
        prompt, cached, new = self.usage()
        response = self._begun | {
            "output": [self._item(block) for block in self._blocks.kept],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": new,
                "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
                "total_tokens": prompt + new,
            },
        }
        if self._blocks.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        self._keep(response)
        return response

    def _item(self, block: Block, has_ended: bool = True) -> Json:
        status = ("completed" if block.is_whole else "incomplete") if has_ended else "in_progress"
        item = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        content = [self._part(block)] if has_ended else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _DELTAS[block.kind], "text": block.text}
        return part | {"annotations": [], "logprobs": self._logprobs(block.tokens)} if block.kind == "text" else part

    def _logprobs(self, tokens: Iterable[ScoredToken]) -> list[Json]:
        return [] if self._token_bytes is None else list(for_chat(tokens, self._token_bytes)["content"])

    def _id_of(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

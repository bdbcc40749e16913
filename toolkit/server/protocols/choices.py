"""Each choice of an answer, as the chunks of a stream and as a whole."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from graphswitch.engine.chat.turn import ChatStream
from graphswitch.engine.delivery.job import Job, Stream
from graphswitch.engine.delivery.results import Piece, Result

from .fields import Json
from .scores import TextOffsets, TokenBytes, for_chat, for_completion, scored


class Choice(Protocol):
    """`whole` and `new_tokens` are for a job that has ended."""

    job: Job

    def chunks(self) -> AsyncIterator[Json]: ...
    def whole(self) -> Json: ...
    def new_tokens(self) -> int: ...


class ChatChoice:
    """`token_bytes` is None unless log-probabilities were asked for."""

    def __init__(self, stream: ChatStream, token_bytes: TokenBytes | None) -> None:
        self.job, self._stream, self._token_bytes = stream.job, stream, token_bytes

    async def chunks(self) -> AsyncIterator[Json]:
        delta: Json = {"role": "assistant", "content": ""}
        async for part in self._stream:
            if part.content:
                delta["content"] = part.content
            if part.reasoning:
                delta["reasoning_content"] = part.reasoning
            if part.tool_call_deltas:
                delta["tool_calls"] = part.tool_call_deltas
            if delta or part.finish_reason or self._token_bytes:
                yield {"delta": delta, "logprobs": self._logprobs(part.piece), "finish_reason": part.finish_reason}
            delta = {}

    def whole(self) -> Json:
        result, reply = self.job.result(), self._stream.reply()
        message = reply.message | {"refusal": None}
        return {"message": message, "logprobs": self._logprobs(result), "finish_reason": reply.finish_reason}

    def new_tokens(self) -> int:
        return len(self.job.result().token_ids)

    def _logprobs(self, output: Piece | Result | None) -> Json | None:
        if self._token_bytes is None or output is None:
            return None
        return for_chat(scored(output.token_ids, output.logprobs, output.top_logprobs), self._token_bytes)


class TextPrompt(NamedTuple):
    """`echoed` is empty without `echo`. `offsets` are those of the prompt's tokens in it, if they are scored."""

    tokenizer: Any
    ids: list[int]
    echoed: str
    offsets: list[int]


class TextChoice:
    """The engine makes at least one token, which is dropped if the request asked for none."""

    def __init__(self, stream: Stream, max_tokens: int, prompt: TextPrompt, token_bytes: TokenBytes | None) -> None:
        self.job, self._stream = stream.job, stream
        self._max_tokens, self._prompt, self._token_bytes = max_tokens, prompt, token_bytes

    async def chunks(self) -> AsyncIterator[Json]:
        if not self._max_tokens or self._prompt.offsets:  # a prompt's scores come only with the result
            await self.job
            yield await asyncio.to_thread(self.whole)
            return
        text, logprobs = self._prompt.echoed, None
        offsets = None if self._token_bytes is None else self._offsets(self._token_bytes)
        async for piece in self._stream:
            if self._token_bytes and offsets:
                tokens = scored(piece.token_ids, piece.logprobs, piece.top_logprobs)
                logprobs = for_completion(tokens, self._token_bytes, offsets.of(piece.token_ids))
            text += piece
            if text or piece.finish_reason or logprobs:
                yield {"text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}
            text = ""

    def whole(self) -> Json:
        result, logprobs = self.job.result(), None
        if not self._max_tokens:
            result = replace(result, token_ids=[], text="", finish_reason="length", logprobs=[], top_logprobs=[])
        if self._token_bytes:
            tokens = scored(result.token_ids, result.logprobs, result.top_logprobs)
            if result.prompt_logprobs is not None:
                prompt_logprobs = [None, *result.prompt_logprobs]  # the first token has none
                prompt_top_logprobs = [None, *(result.prompt_top_logprobs or ())]
                tokens = scored(result.prompt_token_ids, prompt_logprobs, prompt_top_logprobs) + tokens
            offsets = self._prompt.offsets + self._offsets(self._token_bytes).of(result.token_ids)
            logprobs = for_completion(tokens, self._token_bytes, offsets)
        return {"text": self._prompt.echoed + result.text, "logprobs": logprobs, "finish_reason": result.finish_reason}

    def new_tokens(self) -> int:
        return len(self.job.result().token_ids) if self._max_tokens else 0

    def _offsets(self, token_bytes: TokenBytes) -> TextOffsets:
        return TextOffsets(self._prompt.tokenizer, token_bytes, self._prompt.ids, len(self._prompt.echoed))

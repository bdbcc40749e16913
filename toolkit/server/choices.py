"""Each choice of an answer, as the chunks of a stream and as a whole."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from graphswitch.engine.chat.turn import ChatStream
from graphswitch.engine.delivery.job import Job, Stream

from .bodies import CompletionBody
from .scores import Spell, TextOffsets, for_chat, for_completion, scored

Json = dict[str, Any]


class Choice(Protocol):
    """`whole` and `new_tokens` are for a job that has ended."""

    job: Job

    def chunks(self) -> AsyncIterator[Json]: ...
    def whole(self) -> Json: ...
    def new_tokens(self) -> int: ...


class ChatChoice:
    """With no `spell`, it has no log-probabilities."""

    def __init__(self, stream: ChatStream, spell: Spell | None) -> None:
        self.job, self._stream, self._spell = stream.job, stream, spell

    async def chunks(self) -> AsyncIterator[Json]:
        delta: Json = {"role": "assistant", "content": ""}
        calls = 0
        async for part in self._stream:
            texts, piece = {"content": part.content, "reasoning_content": part.reasoning}, part.piece
            delta |= {name: text for name, text in texts.items() if text}
            if part.tool_calls:
                delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(part.tool_calls, calls)]
                calls += len(part.tool_calls)
            if delta or part.finish_reason or self._spell:
                yield {"delta": delta, "logprobs": self._logprobs(piece), "finish_reason": part.finish_reason}
            delta = {}

    def whole(self) -> Json:
        result, reply = self.job.result(), self._stream.reply()
        message = reply.message | {"refusal": None}
        return {"message": message, "logprobs": self._logprobs(result), "finish_reason": reply.finish_reason}

    def new_tokens(self) -> int:
        return len(self.job.result().token_ids)

    def _logprobs(self, of: Any) -> Json | None:
        return for_chat(scored(of.token_ids, of.logprobs, of.top_logprobs), self._spell) if self._spell else None


class TextPrompt(NamedTuple):
    """`echoed` is empty without `echo`. `offsets` are those of the prompt's tokens in it, if they are scored."""

    tokenizer: Any
    ids: list[int]
    echoed: str
    offsets: list[int]


class TextChoice:
    """The engine makes at least one token, which is dropped if the request asked for none."""

    def __init__(self, stream: Stream, body: CompletionBody, prompt: TextPrompt, spell: Spell | None) -> None:
        self.job, self._stream, self._body, self._prompt, self._spell = stream.job, stream, body, prompt, spell

    async def chunks(self) -> AsyncIterator[Json]:
        if not self._body.max_tokens or (self._body.echo and self._spell):  # the prompt's scores come with the result
            await self.job
            yield await asyncio.to_thread(self.whole)
            return
        text, logprobs, offsets = self._prompt.echoed, None, self._spell and self._offsets(self._spell)
        async for piece in self._stream:
            if self._spell and offsets:
                tokens = scored(piece.token_ids, piece.logprobs, piece.top_logprobs)
                logprobs = for_completion(tokens, self._spell, offsets.of(piece.token_ids))
            if (text := text + piece) or piece.finish_reason or logprobs:
                yield {"text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}
            text = ""

    def whole(self) -> Json:
        result, logprobs = self.job.result(), None
        if not self._body.max_tokens:
            result = replace(result, token_ids=[], text="", finish_reason="length", logprobs=[], top_logprobs=[])
        if self._spell:
            tokens = scored(result.token_ids, result.logprobs, result.top_logprobs)
            if result.prompt_logprobs is not None:
                own, likeliest = [None, *result.prompt_logprobs], [None, *(result.prompt_top_logprobs or ())]
                tokens = scored(result.prompt_token_ids, own, likeliest) + tokens
            offsets = self._prompt.offsets + self._offsets(self._spell).of(result.token_ids)
            logprobs = for_completion(tokens, self._spell, offsets)
        return {"text": self._prompt.echoed + result.text, "logprobs": logprobs, "finish_reason": result.finish_reason}

    def new_tokens(self) -> int:
        return len(self.job.result().token_ids) if self._body.max_tokens else 0

    def _offsets(self, spell: Spell) -> TextOffsets:
        return TextOffsets(self._prompt.tokenizer, spell, self._prompt.ids, len(self._prompt.echoed))

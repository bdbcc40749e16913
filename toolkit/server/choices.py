"""Each choice of an answer, as the chunks of a stream and as a whole."""

from collections.abc import AsyncIterator
from typing import Any, Protocol

from graphswitch.delivery.job import Job, Stream
from graphswitch.serving.chat import ChatStream

from .bodies import CompletionBody
from .scores import Spell, for_chat, for_completion, scored

Json = dict[str, Any]


class Choice(Protocol):
    job: Job

    def chunks(self) -> AsyncIterator[Json]: ...
    async def whole(self) -> Json: ...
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

    async def whole(self) -> Json:
        result, reply = await self.job, self._stream.reply()
        message = reply.message | {"refusal": None}
        return {"message": message, "logprobs": self._logprobs(result), "finish_reason": reply.finish_reason}

    def new_tokens(self) -> int:
        return len(self.job.result().token_ids)

    def _logprobs(self, of: Any) -> Json | None:
        return for_chat(scored(of.token_ids, of.logprobs, of.top_logprobs), self._spell) if self._spell else None


class TextChoice:
    """The engine makes at least one token, which is dropped if the request asked for none."""

    def __init__(self, stream: Stream, body: CompletionBody, echoed: str, spell: Spell | None) -> None:
        self.job, self._stream, self._body, self._echoed, self._spell = stream.job, stream, body, echoed, spell

    async def chunks(self) -> AsyncIterator[Json]:
        if not self._body.max_tokens or (self._body.echo and self._spell):  # the prompt's scores come with the result
            yield await self.whole()
            return
        text, offset, logprobs = self._echoed, 0, None
        async for piece in self._stream:
            if self._spell:
                tokens = scored(piece.token_ids, piece.logprobs, piece.top_logprobs)
                logprobs, offset = for_completion(tokens, self._spell, offset)
            if (text := text + piece) or piece.finish_reason or logprobs:
                yield {"text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}
            text = ""

    async def whole(self) -> Json:
        result, is_kept = await self.job, bool(self._body.max_tokens)
        tokens = scored(result.token_ids, result.logprobs, result.top_logprobs) * is_kept
        if result.prompt_logprobs is not None:
            own, likeliest = [None, *result.prompt_logprobs], [None, *(result.prompt_top_logprobs or ())]
            tokens = scored(result.prompt_token_ids, own, likeliest) + tokens
        return {
            "text": self._echoed + result.text * is_kept,
            "logprobs": for_completion(tokens, self._spell, 0)[0] if self._spell else None,
            "finish_reason": result.finish_reason if is_kept else "length",
        }

    def new_tokens(self) -> int:
        return len(self.job.result().token_ids) * bool(self._body.max_tokens)

"""Sends an answer, whole or as server-sent events, and ends its requests when its client leaves or stops reading."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from . import bodies, limits
from .choices import Choice, Json
from .errors import ApiError, as_api_error, stopped
from .metrics import Metrics
from .reading import until_disconnected

_EVENT_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Answer(Response):
    """`choices` has `body.n` for each prompt in turn. `on_end` is called once, however the answer ends."""

    def __init__(
        self,
        body: bodies.Sampling,
        choices: Sequence[Choice],
        metrics: Metrics,
        began: float,
        on_end: Callable[[], object],
    ) -> None:
        super().__init__()
        self._request, self._choices = body, choices
        self._metrics, self._began, self._on_end = metrics, began, on_end
        kind, prefix = "text_completion", "cmpl"
        if isinstance(body, bodies.ChatBody):
            kind, prefix = "chat.completion.chunk" if body.stream else "chat.completion", "chatcmpl"
        id_ = f"{prefix}-{secrets.token_hex(12)}"
        self._envelope: Json = {"id": id_, "object": kind, "created": int(time.time()), "model": body.model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`on_end` is called before the last bytes go, so that the client's next request finds its place free."""
        is_stream = self._request.stream
        work = asyncio.create_task(self._stream(send) if is_stream else self._whole())
        watch = asyncio.create_task(until_disconnected(receive))
        last: bytes | ApiError | None = None
        try:
            done, _ = await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work in done:
                last = work.result()
        except TimeoutError:  # the client has stopped reading
            pass
        except asyncio.CancelledError:
            last = stopped()
        except Exception as error:
            last = as_api_error(error)
        finally:
            work.cancel()
            watch.cancel()
            for choice in self._choices:
                choice.job.cancel()
            self._on_end()
        if last is None:
            return
        if not is_stream:
            response = last.response() if isinstance(last, ApiError) else Response(last, media_type="application/json")
            return await response(scope, receive, send)
        with suppress(TimeoutError, asyncio.CancelledError):
            if last:
                await _write(send, to_json(last.body) if isinstance(last, ApiError) else last)
            await _write(send, b"[DONE]", is_last=True)

    async def _whole(self) -> bytes:
        """An answer may be large, so another thread serialises it, and makes each choice only as it is written."""
        for choice in self._choices:
            await choice.job
        choices = ({"index": index} | choice.whole() for index, choice in enumerate(self._choices))
        return await asyncio.to_thread(to_json, self._envelope | {"choices": choices, "usage": self._usage()})

    async def _stream(self, send: Send) -> bytes:
        """Returns the event with the usage, if that was asked for."""
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM_HEADERS})
        has_usage = self._request.stream_options.include_usage
        envelope = self._envelope | ({"usage": None} if has_usage else {})

        async def relay(index: int, choice: Choice) -> None:
            is_first = index == 0
            async for chunk in choice.chunks():
                if is_first:
                    self._metrics.first_token.observe(time.perf_counter() - self._began)
                    is_first = False
                chunk["index"] = index
                await _write(send, to_json(envelope | {"choices": [chunk]}))

        try:
            async with asyncio.TaskGroup() as group:
                for index, choice in enumerate(self._choices):
                    group.create_task(relay(index, choice))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        usage = self._usage()  # the metrics count the tokens whether or not the client asks for them
        return to_json(envelope | {"choices": [], "usage": usage}) if has_usage else b""

    def _usage(self) -> Json:
        one_per_prompt = [choice.job.result() for choice in self._choices[:: self._request.n]]
        prompt = sum(len(result.prompt_token_ids) for result in one_per_prompt)
        cached = sum(result.cached_tokens for result in one_per_prompt)
        new = sum(choice.new_tokens() for choice in self._choices)
        self._metrics.count_tokens(prompt, cached, new)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


async def _write(send: Send, data: bytes, is_last: bool = False) -> None:
    async with asyncio.timeout(limits.TIMEOUT):
        await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not is_last})

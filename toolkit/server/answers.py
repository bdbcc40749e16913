"""Sends an answer, whole or as server-sent events, and ends its requests when its client leaves or stops reading."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from . import limits
from .errors import ApiError, as_api_error, stopped
from .protocols.writer import Writer
from .reading import until_disconnected
from .records import Record

_EVENT_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Answer(Response):
    """`on_end` is called once, however the answer ends."""

    def __init__(self, writer: Writer, is_stream: bool, record: Record, on_end: Callable[[], object]) -> None:
        super().__init__()
        self._writer, self._is_stream, self._record, self._on_end = writer, is_stream, record, on_end
        self._last_write = time.perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`on_end` is called before the last bytes go, so that the client's next request finds its place free."""
        work = asyncio.create_task(self._stream(send) if self._is_stream else self._whole())
        watch = asyncio.create_task(until_disconnected(receive))
        last: bytes | ApiError | None = None
        try:
            done, _ = await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work in done:
                last = work.result()
                self._record.usage = self._writer.usage()
        except TimeoutError:  # the client has stopped reading
            pass
        except asyncio.CancelledError:
            last = stopped()
        except Exception as error:
            last = as_api_error(error)
        finally:
            work.cancel()
            watch.cancel()
            for job in self._writer.jobs:
                job.cancel()
            self._on_end()
        if last is None:
            self._record.status = 499
        elif not self._is_stream:
            response = (
                Response(last, media_type="application/json") if isinstance(last, bytes) else last.response(scope)
            )
            await response(scope, receive, send)
        else:
            if isinstance(last, ApiError):
                self._record.status, last = last.status, self._writer.failure(last)
            with suppress(TimeoutError, asyncio.CancelledError):
                await self._write(send, last, is_last=True)

    async def _whole(self) -> bytes:
        """An answer may be large, so another thread makes it."""
        for job in self._writer.jobs:
            await job
        return await asyncio.to_thread(lambda: to_json(self._writer.whole()))

    async def _stream(self, send: Send) -> bytes:
        """Returns the last events."""
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM_HEADERS})
        await self._write(send, self._writer.start())
        try:
            async with asyncio.TaskGroup() as group:
                keeping_alive = group.create_task(self._keep_alive(send))
                await asyncio.wait([group.create_task(self._relay(send, each)) for each in self._writer.streams()])
                keeping_alive.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return self._writer.end()

    async def _relay(self, send: Send, events: AsyncIterator[bytes]) -> None:
        async for data in events:
            if self._record.first_token is None:
                self._record.first_token = time.perf_counter() - self._record.began
            await self._write(send, data)

    async def _keep_alive(self, send: Send) -> None:
        """Proxies and clients give up on a silent stream, and a long prompt may take minutes."""
        while True:
            await asyncio.sleep(self._last_write + limits.KEEP_ALIVE - time.perf_counter())
            if time.perf_counter() >= self._last_write + limits.KEEP_ALIVE:
                await self._write(send, self._writer.keep_alive)

    async def _write(self, send: Send, data: bytes, is_last: bool = False) -> None:
        if data:
            self._last_write = time.perf_counter()
            async with asyncio.timeout(limits.TIMEOUT):
                await send({"type": "http.response.body", "body": data, "more_body": not is_last})

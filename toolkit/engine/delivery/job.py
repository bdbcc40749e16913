"""The caller's side of a request: waiting for its result, or reading it as a stream."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Self

from graphswitch.eager.cpu import release_threads

from .results import Piece, Result, joined


class Job:
    """A submitted request. `await job` is `job.result()` for asyncio; cancelling that task cancels the job.

    Attributes:
        id: counts from 0 in each engine.
    """

    def __init__(self, id_: int, cancel: Callable[[int], None]) -> None:
        self.id = id_
        self._cancel = cancel
        self._future: Future[Result] = Future()
        self._future.set_running_or_notify_cancel()
        self._pieces: list[Piece] = []
        self._next_arrival: Future[None] | None = None  # made only for a reader that waits
        self._lock = threading.Lock()

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. Raises the request's error if it failed, or TimeoutError while it goes on."""
        if not self.done():
            release_threads()
        return self._future.result(timeout)

    def exception(self) -> BaseException | None:
        """Wait for the end, and return the request's error if it failed."""
        return self._future.exception()

    def done(self) -> bool:
        return self._future.done()

    def add_done_callback(self, callback: "Callable[[Job], None]") -> None:
        """The callback runs on the engine's thread, or at once if the job has ended, and must not block."""
        self._future.add_done_callback(lambda _: callback(self))

    def cancel(self) -> None:
        """End the request before the next step. Its result holds what there is, with the reason "cancelled"."""
        if not self.done():
            self._cancel(self.id)

    def __await__(self) -> Generator[Any, None, Result]:
        release_threads()
        try:
            return (yield from asyncio.wrap_future(self._future).__await__())
        finally:
            self.cancel()

    def _deliver(self, piece: Piece | None, outcome: Result | BaseException | None) -> None:
        with self._lock:
            if piece is not None:
                self._pieces.append(piece)
            if isinstance(outcome, BaseException):
                self._future.set_exception(outcome)
            elif outcome is not None:
                self._future.set_result(outcome)
            waiting, self._next_arrival = self._next_arrival, None
        if waiting is not None:
            waiting.set_result(None)

    def _arrival(self, index: int) -> Future[None] | None:
        """A future for the next delivery. None if the piece of that index, or the end, has come already."""
        with self._lock:
            if index < len(self._pieces) or self.done():
                return None
            if self._next_arrival is None:
                self._next_arrival = Future()
                self._next_arrival.set_running_or_notify_cancel()
            return self._next_arrival


class Stream:
    """A request's pieces, by `for` or `async for`. Closing it or dropping it cancels the request.

    Attributes:
        job: the request, for its result.
        interval: gives the seconds that `async for` lets pass after a piece. What comes meanwhile is joined into one.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.interval: Callable[[], float] = lambda: 0.0
        self._index = 0
        self._ending: asyncio.Future[None] | None = None
        self._cancel = weakref.finalize(self, job.cancel)

    def close(self) -> None:
        """Returns once the request has left the engine."""
        self._cancel()
        wait([self.job._future])

    async def aclose(self) -> None:
        self._cancel()
        with suppress(Exception):
            await self.job

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        if (arrival := self._arrival()) is not None:
            arrival.result()
        return self._take(StopIteration)

    async def __anext__(self) -> Piece:
        if self._index and (interval := self.interval()) > 0 and not self.job.done():
            await asyncio.wait([self._end()], timeout=interval)
        if (arrival := self._arrival()) is not None:
            await asyncio.wrap_future(arrival)
        pieces = [self._take(StopAsyncIteration)]
        while self._ending is not None and self._index < len(self.job._pieces):
            pieces.append(self._take(StopAsyncIteration))
        return joined(pieces)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _end(self) -> asyncio.Future[None]:
        if self._ending is None:
            ended: Future[None] = Future()
            self.job.add_done_callback(lambda _: ended.set_result(None))
            self._ending = asyncio.wrap_future(ended)
        return self._ending

    def _arrival(self) -> Future[None] | None:
        if self._index == 0:
            release_threads()
        return self.job._arrival(self._index) if self._cancel.alive else None

    def _take(self, end: type[Exception]) -> Piece:
        if not self._cancel.alive:
            raise end
        if self._index == len(self.job._pieces):
            self.job.result()  # raises the request's error, if it failed
            raise end
        self._index += 1
        return self.job._pieces[self._index - 1]

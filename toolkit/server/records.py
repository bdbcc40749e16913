"""What is noted of each request, for the metrics and for one line in the log. It holds none of the client's text."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .metrics import Metrics
from .protocols.writer import Usage

_MAX_LINES = 4096  # that wait to be written


@dataclass
class Record:
    """It is in each request's state. A stream's `status` is how it ended, though its header has said 200."""

    began: float = field(default_factory=time.perf_counter)
    status: int = 499
    model: str | None = None
    usage: Usage | None = None
    first_token: float | None = None  # seconds


class Recorder:
    """A path that is no route's counts as "other", so that clients can write neither labels nor lines."""

    def __init__(self, app: ASGIApp, metrics: Metrics, log: Callable[[str], None]) -> None:
        self._app, self._metrics, self._log = app, metrics, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = scope.setdefault("state", {})["record"] = Record()
        is_noted = False

        async def noting(message: Message) -> None:
            nonlocal is_noted
            if message["type"] == "http.response.start":
                record.status = message["status"]
            elif not message.get("more_body"):  # before the client has its answer, and can read the metrics
                is_noted = True
                self._note(scope, record)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            if not is_noted:
                self._note(scope, record)

    def _note(self, scope: Scope, record: Record) -> None:
        route, state = getattr(scope.get("route"), "path", "other"), scope["state"]
        self._metrics.responses.labels(route, record.status).inc()
        fields = {"client": state.get("client", "").replace(" ", ":") or None, "model": record.model}
        if record.usage is not None:
            self._metrics.count_tokens(*record.usage)
            fields |= dict(zip(("prompt_tokens", "cached_tokens", "new_tokens"), record.usage, strict=True))
        if record.first_token is not None:
            self._metrics.first_token.observe(record.first_token)
            fields["first_token"] = f"{record.first_token:.3f}s"
        fields["total"] = f"{time.perf_counter() - record.began:.3f}s"
        details = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
        self._log(f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {scope['method']} {route} {record.status} {details}")


class ErrorStreamLog(logging.Handler):
    """A thread of its own writes the lines. If nobody reads them, they are dropped, and the server goes on."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_MAX_LINES)
        self._thread = threading.Thread(target=self._write, name="graphswitch log", daemon=True)
        self._thread.start()

    def __call__(self, line: str | None) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def emit(self, record: logging.LogRecord) -> None:
        self(self.format(record))

    def finish(self) -> None:
        self(None)
        self._thread.join(timeout=1)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                os.write(2, f"{line}\n".encode(errors="replace"))  # `sys.stderr` has a lock, which exit waits for

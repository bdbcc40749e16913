"""A connection that is dropped when idle. uvicorn's own waits without end for headers, and for a client to read."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from . import limits


class Connection(HttpToolsProtocol):
    _timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # None unless headers are arriving

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > limits.MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are over the limit of {limits.MAX_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_timer()

    def _start_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.loop.call_later(limits.TIMEOUT, self._drop_if_idle, self.transport.get_write_buffer_size())

    def _drop_if_idle(self, unsent_before: int) -> None:
        is_answering = self.cycle is not None and not self.cycle.response_complete and not self.transport.is_closing()
        unsent = self.transport.get_write_buffer_size()
        is_being_read = unsent > 0 and unsent != unsent_before
        if is_answering or is_being_read:
            self._start_timer()
        else:
            self.transport.abort()

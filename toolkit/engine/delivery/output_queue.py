"""Pieces from an engine to a reader in another process, as lines of JSON over a socket in a private folder."""

import json
import os
import queue
import shutil
import socket
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from .results import Piece

_MAX_FOLDER_LENGTH = 60  # a socket's whole path must fit in about 100 bytes
_END = b"null\n"

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class OutputQueue:
    """The reading end. Give it, or its `address`, to one engine on this host as `deliver_to`.

    Iterating gives the pieces of all that engine's requests until it is closed. If its process dies, or ends without
    closing it, the pieces that came are followed by a ConnectionError.
    """

    def __init__(self) -> None:
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_LENGTH
        folder = tempfile.mkdtemp(prefix="graphswitch-", dir=None if is_short else "/tmp")
        self.address = str(Path(folder, "queue"))
        self._pieces: queue.SimpleQueue[Piece | Exception] = queue.SimpleQueue()
        listener = _tracked(socket.socket(socket.AF_UNIX))
        sockets = [listener]  # the reading thread adds its connection
        self._close = weakref.finalize(self, _shut, sockets, folder, os.getpid())
        listener.bind(self.address)
        listener.listen()
        threading.Thread(target=_receive, args=(sockets, self._pieces), name="graphswitch queue", daemon=True).start()

    def get(self, timeout: float | None = None) -> Piece:
        """The next piece. Raises `queue.Empty` after `timeout` seconds, which may be 0, and EOFError at the end."""
        if not self._close.alive:
            raise EOFError("this queue is closed")
        piece = self._pieces.get(timeout=timeout)
        if isinstance(piece, Exception):
            self._pieces.put(piece)
            raise piece
        return piece

    def close(self) -> None:
        self._close()
        self._pieces.put(EOFError("this queue is closed"))

    def __iter__(self) -> Iterator[Piece]:
        with suppress(EOFError):
            while True:
                yield self.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the address."""
        return str, (self.address,)


class Producer:
    """The writing end."""

    def __init__(self, target: "OutputQueue | str") -> None:
        if not isinstance(address := getattr(target, "address", target), str):
            raise TypeError(f"deliver_to must be a gs.OutputQueue or its address, not {type(target).__name__}")
        path = Path(address)
        self._socket = _tracked(socket.socket(socket.AF_UNIX))
        try:
            if path.name != "queue" or not path.parent.name.startswith("graphswitch-") or not path.is_socket():
                raise FileNotFoundError(address)
            self._socket.connect(str(path.rename(path.with_name("taken"))))  # only one engine can rename it
        except OSError:
            self._socket.close()
            raise ValueError(
                f"{address} is not an open queue that awaits an engine; make one gs.OutputQueue for each engine"
            ) from None

    def send(self, piece: Piece) -> None:
        fields = piece.text, piece.request_id, piece.token_ids, piece.finish_reason, piece.error
        if not self._write(json.dumps(fields).encode() + b"\n"):
            with suppress(RuntimeWarning):  # if warnings are errors: the requests are not to blame
                warnings.warn("the queue's reader has gone; results stay in this process", RuntimeWarning, stacklevel=1)

    def close(self, has_ended: bool) -> None:
        if has_ended:
            self._write(_END)
        self._socket.close()

    def _write(self, data: bytes) -> bool:
        """Returns False for the first write that fails. Later writes are dropped."""
        try:
            if self._socket.fileno() >= 0:
                self._socket.sendall(data)
        except OSError:
            self._socket.close()
            return False
        return True


def _receive(sockets: list[socket.socket], pieces: "queue.SimpleQueue[Piece | Exception]") -> None:
    """Always reads, so that an engine never waits for a slow reader."""
    end: Exception = ConnectionError("the engine's process died, or ended without closing the engine")
    with suppress(OSError, ValueError, TypeError):
        connection, _ = sockets[0].accept()
        sockets.append(_tracked(connection))
        with connection.makefile("rb") as lines:
            for line in lines:
                if line == _END:
                    end = EOFError("the engine has been closed")
                    break
                pieces.put(Piece(*json.loads(line)))
    pieces.put(end)


def _shut(sockets: list[socket.socket], folder: str, owner: int) -> None:
    if os.getpid() == owner:
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        shutil.rmtree(folder, ignore_errors=True)


def _tracked(new: socket.socket) -> socket.socket:
    _sockets.add(new)
    return new


def _close_inherited() -> None:
    """A child that kept a socket open would hide its parent's death."""
    for each in list(_sockets):
        if (descriptor := each.detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_inherited)

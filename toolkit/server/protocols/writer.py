"""What the server needs of a protocol in order to send an answer."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from pydantic_core import to_json

from graphswitch.engine.delivery.job import Job
from graphswitch.server.errors import ApiError

from .fields import Json


class Usage(NamedTuple):
    """Tokens. The cached ones are among the prompt's."""

    prompt: int = 0
    cached: int = 0
    new: int = 0


class Writer(ABC):
    """One answer, sent whole or as server-sent events. `usage`, `whole` and `end` are for ended jobs."""

    jobs: Sequence[Job]
    keep_alive = b": keep-alive\n\n"

    def usage(self) -> Usage:
        result = self.jobs[0].result()
        return Usage(len(result.prompt_token_ids), result.cached_tokens, len(result.token_ids))

    @abstractmethod
    def whole(self) -> Json: ...

    def start(self) -> bytes:
        """The events that need no token."""
        return b""

    @abstractmethod
    def streams(self) -> Sequence[AsyncIterator[bytes]]:
        """The events of each job, as its tokens come."""

    @abstractmethod
    def end(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """In place of `end`."""


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), to_json(data))

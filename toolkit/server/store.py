"""The responses that later requests may follow. They are kept in memory, and apart for each client."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import from_json, to_json

from . import limits
from .errors import ApiError
from .protocols.fields import Json
from .protocols.responses import response_of
from .protocols.responses_input import add_output

_OVERHEAD = 512  # bytes of an entry, besides its JSON


class _Stored(NamedTuple):
    """As JSON, whose size is known."""

    response: bytes
    messages: bytes  # the whole conversation up to its end, so that it needs no earlier entry

    @property
    def nbytes(self) -> int:
        return len(self.response) + len(self.messages) + _OVERHEAD


class ResponseStore:
    """When it is full, the client that holds the most loses its least recently used response."""

    def __init__(self) -> None:
        self._by_client: dict[str, OrderedDict[str, _Stored]] = {}
        self._bytes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def keep(self, client: str, messages: list[Json], response: Json) -> None:
        add_output(messages, response["output"])
        stored = _Stored(to_json(response), to_json(messages))
        with self._lock:
            self._by_client.setdefault(client, OrderedDict())[response["id"]] = stored
            self._bytes[client] += stored.nbytes
            while self._bytes.total() > limits.MAX_STORED_BYTES:
                [(largest, _)] = self._bytes.most_common(1)
                self._remove(largest, next(iter(self._by_client[largest])))

    def response(self, client: str, id_: str) -> bytes:
        return self._find(client, id_).response

    def messages(self, client: str, id_: str) -> list[Json]:
        data = self._find(client, id_, "previous_response_id").messages
        if len(data) > limits.MAX_BODY_BYTES:
            problem = f"that conversation is over the limit of {limits.MAX_BODY_BYTES:,} bytes; start another"
            raise ApiError(400, problem, "previous_response_id")
        messages: list[Json] = from_json(data)
        return messages

    def items(self, client: str, ids: Sequence[str]) -> dict[str, Json]:
        """Of the responses' outputs, by id."""
        responses = [self._find(client, response_of(id_), "input").response for id_ in ids]
        if sum(map(len, responses)) > limits.MAX_BODY_BYTES:
            problem = f"input refers to over the limit of {limits.MAX_BODY_BYTES:,} bytes; send the items themselves"
            raise ApiError(400, problem, "input")
        items = {item["id"]: item for data in set(responses) for item in from_json(data)["output"]}
        if missing := set(ids) - items.keys():
            raise ApiError(404, f"there is no item {min(missing)[:100]!r}", "input")
        return items

    def delete(self, client: str, id_: str) -> None:
        self._find(client, id_)
        with self._lock:
            self._remove(client, id_)

    def _find(self, client: str, id_: str, field: str | None = None) -> _Stored:
        with self._lock:
            if id_ in (own := self._by_client.get(client, OrderedDict())):
                own.move_to_end(id_)
                return own[id_]
        problem = f"there is no response {id_[:100]!r}; it was not stored, or has been dropped, so send the whole input"
        raise ApiError(404, problem, field, "previous_response_not_found" if field else None)

    def _remove(self, client: str, id_: str) -> None:
        if (stored := self._by_client.get(client, OrderedDict()).pop(id_, None)) is not None:
            self._bytes[client] -= stored.nbytes
            if not self._by_client[client]:
                del self._by_client[client], self._bytes[client]

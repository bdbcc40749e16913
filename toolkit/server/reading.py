"""Receives a request's body and parses it, within the limits."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from . import limits
from .errors import ApiError, client_left

B = TypeVar("B", bound=BaseModel)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SMALL_BODY = 2**16  # bytes, which are parsed sooner than another thread could be asked to


class BodyReader:
    """A body counts by the bytes that have come, so clients that send slowly take nothing from the others."""

    def __init__(self) -> None:
        self._pending_bytes = 0
        self._large_turns = asyncio.Semaphore(2)

    @asynccontextmanager
    async def reading(self, request: Request, kind: type[B]) -> AsyncIterator[B]:
        """Two blocks with large bodies run at a time. So their memory is bounded, and threads are left for others."""
        data = bytearray()
        try:
            await self._receive(request, data)
            if len(data) < _SMALL_BODY:
                yield parsed(bytes(data), kind)
                return
            async with self._large_turns:
                await check_connected(request)
                yield await asyncio.to_thread(parsed, bytes(data), kind)
        finally:
            self._pending_bytes -= len(data)

    async def _receive(self, request: Request, data: bytearray) -> None:
        too_large = ApiError(413, f"the body is larger than the limit of {limits.MAX_BODY_BYTES:,} bytes")
        if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
            raise too_large
        try:
            async with asyncio.timeout(limits.PATIENCE):
                async for chunk in request.stream():
                    if (size := len(data) + len(chunk)) > limits.MAX_BODY_BYTES:
                        raise too_large
                    if size > _SMALL_BODY and self._pending_bytes + len(chunk) > limits.MAX_PENDING_BYTES:
                        raise ApiError(
                            503, "the server is reading too many large bodies; try again soon", code="overloaded"
                        )
                    data += chunk
                    self._pending_bytes += len(chunk)
        except (TimeoutError, ClientDisconnect):
            raise ApiError(408, f"the body did not arrive within {limits.PATIENCE:g} seconds") from None


async def check_connected(request: Request) -> None:
    if await request.is_disconnected():
        raise client_left()


async def until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def parsed(body: bytes, kind: type[B]) -> B:
    """A field that is null counts as left out."""
    _check_counts(body)
    try:
        value = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(
            400, f"the body is not valid JSON, or nests more than {limits.MAX_NESTING} deep ({error})"
        ) from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(limits.MAX_NESTING):
        level = [
            x for each in level for x in (each.values() if type(each) is dict else each) if type(x) in (dict, list)
        ]
    if level:
        raise ApiError(400, f"the body nests more than {limits.MAX_NESTING} deep")
    try:
        return kind.model_validate({name: field for name, field in value.items() if field is not None})
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        name = ".".join(str(step)[:64] for step in first["loc"] if step not in ("str", "list[str]"))
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter") from None
        raise ApiError(400, f"{name}: {first['msg']}", name) from None


def _check_counts(body: bytes) -> None:
    """Counts the punctuation outside its strings, which bounds what parsing would allocate."""
    if len(body) <= limits.MAX_FIELDS:
        return
    bare, strings = _STRING.subn(b"", body, count=2 * limits.MAX_FIELDS)
    if strings == 2 * limits.MAX_FIELDS or sum(map(bare.count, (b":", b"[", b"{"))) > limits.MAX_FIELDS:
        raise ApiError(400, f"the body has over the limit of {limits.MAX_FIELDS:,} fields, objects, lists or strings")
    if bare.count(b",") > limits.MAX_VALUES:
        raise ApiError(400, f"the body has over the limit of {limits.MAX_VALUES:,} values")

"""Receives a request's body and parses it, within the limits."""

import asyncio
import re
from codecs import BOM_UTF8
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
_SMALL_BODY = 2**16  # bytes; parsing so few is quicker than handing them to another thread


class BodyReader:
    """A body counts by the bytes that have come, so clients that send slowly take nothing from the others."""

    def __init__(self) -> None:
        self._pending_bytes = 0
        self._large_bodies = asyncio.Semaphore(2)

    @asynccontextmanager
    async def reading(self, request: Request, body_class: type[B]) -> AsyncIterator[B]:
        """Yields the parsed body. At most two blocks have a large one at a time, which bounds memory and threads."""
        data = bytearray()
        try:
            await self._receive(request, data)
            if len(data) < _SMALL_BODY:
                yield parsed(bytes(data), body_class)
                return
            async with self._large_bodies:
                await check_connected(request)
                yield await asyncio.to_thread(parsed, bytes(data), body_class)
        finally:
            self._pending_bytes -= len(data)

    async def _receive(self, request: Request, data: bytearray) -> None:
        too_large = ApiError(413, f"the body is larger than the limit of {limits.MAX_BODY_BYTES:,} bytes")
        if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
            raise too_large
        try:
            async with asyncio.timeout(limits.TIMEOUT):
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
            raise ApiError(408, f"the body did not arrive within {limits.TIMEOUT:g} seconds") from None


async def check_connected(request: Request) -> None:
    if await request.is_disconnected():
        raise client_left()


async def until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def parsed(body: bytes, body_class: type[B]) -> B:
    _check_counts(body)
    try:
        value = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(
            400, f"the body is not valid JSON, or nests more than {limits.MAX_NESTING} deep ({error})"
        ) from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    _check_nesting(value)
    try:
        return body_class.model_validate(value)
    except ValidationError as error:
        raise _refusal(error, value) from None


def _refusal(error: ValidationError, body: dict[str, Any]) -> ApiError:
    """A field of several types has an error for each. The one that got furthest into the body is the one to tell."""
    problems = error.errors(include_input=False, include_url=False, include_context=False)
    path, problem = max(
        ((_path_in(body, each["loc"], each["type"]), each) for each in problems), key=lambda x: len(x[0])
    )
    name = ".".join(path)
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
    return ApiError(400, f"{name}: {problem['msg'][:300]}", name)


def _path_in(value: Any, location: tuple[int | str, ...], kind: str) -> list[str]:
    """Without the steps that only name one of a field's types."""
    path, last = [], len(location) - 1
    for index, step in enumerate(location):
        is_inside = step in value if isinstance(value, dict) else isinstance(value, list) and isinstance(step, int)
        is_its_type = index < last and isinstance(value, dict) and step == value.get("type")
        if (is_inside and not is_its_type) or (kind == "missing" and index == last):
            path.append(str(step)[:64])
            value = value[step] if is_inside else None
    return path


def _check_nesting(body: dict[str, Any]) -> None:
    containers: list[Any] = [body]  # the objects and lists at one depth
    for _ in range(limits.MAX_NESTING):
        parents, containers = containers, []
        for parent in parents:
            children = parent.values() if type(parent) is dict else parent
            containers += [child for child in children if type(child) in (dict, list)]
    if containers:
        raise ApiError(400, f"the body nests more than {limits.MAX_NESTING} deep")


def _check_counts(body: bytes) -> None:
    """Counts the punctuation outside the body's strings, which bounds what parsing would allocate."""
    if len(body) <= limits.MAX_FIELDS:
        return
    bare, strings = _STRING.subn(b"", body, count=2 * limits.MAX_FIELDS)
    if strings == 2 * limits.MAX_FIELDS or sum(map(bare.count, (b":", b"[", b"{"))) > limits.MAX_FIELDS:
        raise ApiError(400, f"the body has over the limit of {limits.MAX_FIELDS:,} fields, objects, lists or strings")
    if bare.count(b",") > limits.MAX_VALUES:
        raise ApiError(400, f"the body has over the limit of {limits.MAX_VALUES:,} values")

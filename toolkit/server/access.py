"""Who may use the server: never a page in a browser, and if there are API keys, only a client that has one."""

import ipaddress
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Access:
    """Names each request's `client` in its state: by its key, or else by its address.

    `is_local` says that the server listens on loopback. Another name in Host then means DNS rebinding.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str], is_local: bool) -> None:
        self._app, self._keys, self._is_local = app, [key.encode() for key in keys], is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                scope.setdefault("state", {})["client"] = self._client(scope)
            except ApiError as refusal:
                return await refusal.response()(scope, receive, send)
        await self._app(scope, receive, send)

    def _client(self, scope: Scope) -> str:
        headers = Headers(scope=scope)
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "a page in a browser may not use this server")
        if not self._keys and self._is_local and not is_loopback(_hostname(headers.get("host", "localhost"))):
            raise ApiError(403, "the Host header does not name this machine; behind a proxy, set an API key")
        if not self._keys or scope["path"] == "/health":
            address, _port = scope.get("client") or ("", 0)
            return f"address {address}"
        scheme, _, given = headers.get("authorization", "").partition(" ")
        for number, key in enumerate(self._keys):
            if scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key):
                return f"key {number}"
        raise ApiError(
            401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'", code="invalid_api_key"
        )


def _hostname(header: str) -> str | None:
    try:
        return urlsplit(f"//{header}").hostname
    except ValueError:
        return None

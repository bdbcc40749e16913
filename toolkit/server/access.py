"""Who may use the server: no page in a browser, and with a key only those who have it."""

import ipaddress
import secrets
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
    """`is_local` says that the server listens on loopback. Another name in Host then means DNS rebinding."""

    def __init__(self, app: ASGIApp, key: str | None, is_local: bool) -> None:
        self._app, self._key, self._is_local = app, key, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return ApiError(403, "a page in a browser may not use this server")
        if self._key is None:
            if self._is_local and not is_loopback(_hostname(headers.get("host", "localhost"))):
                return ApiError(403, "the Host header does not name this machine; behind a proxy, set an API key")
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if path == "/health" or (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), self._key.encode())
        ):
            return None
        return ApiError(
            401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'", code="invalid_api_key"
        )


def _hostname(header: str) -> str | None:
    try:
        return urlsplit(f"//{header}").hostname
    except ValueError:
        return None

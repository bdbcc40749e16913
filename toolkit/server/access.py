"""Who may use the server: only the pages that are named, and if there are API keys, only a client that has one."""

import ipaddress
import secrets
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class AccessRules(NamedTuple):
    """Who is let in.

    Attributes:
        is_local: the server listens on loopback. A name in Host that is not among `hosts` then means DNS rebinding.
        origins: of the pages that may use it.
    """

    keys: Sequence[str] = ()
    is_local: bool = True
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()


class Access:
    """Names each request's `client` in its state: by its key, or else by its address."""

    def __init__(self, app: ASGIApp, rules: AccessRules) -> None:
        self._app, self._rules, self._keys = app, rules, [key.encode() for key in rules.keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                scope.setdefault("state", {})["client"] = self._client(scope)
            except ApiError as refusal:
                return await refusal.response(scope)(scope, receive, send)
        await self._app(scope, receive, send)

    def _client(self, scope: Scope) -> str:
        headers, rules = Headers(scope=scope), self._rules
        is_from_a_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
        if is_from_a_page and headers.get("origin") not in rules.origins:
            raise ApiError(403, "a page in a browser may not use this server, unless --allow-origin names it")
        host = _hostname(headers.get("host", "localhost"))
        if not self._keys and rules.is_local and not is_loopback(host) and host not in rules.hosts:
            raise ApiError(403, "the Host header does not name this machine; set an API key, or add --allow-host")
        if not self._keys or scope["path"] == "/health":
            address, _port = scope.get("client") or ("", 0)
            return f"address {address}"
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        for number, key in enumerate(self._keys):
            if any(secrets.compare_digest(each.encode("latin-1"), key) for each in given):
                return f"key {number}"
        advice = "send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise ApiError(401, f"the API key is missing or wrong; {advice}", code="invalid_api_key")


def _hostname(header: str) -> str | None:
    try:
        return urlsplit(f"//{header}").hostname
    except ValueError:
        return None

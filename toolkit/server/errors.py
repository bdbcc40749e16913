"""Errors, in OpenAI's shape or in Anthropic's."""

import logging
import traceback
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Scope

_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def message(self) -> str:
        return str(self).encode(errors="replace").decode()

    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {} if self.code is None else {"details": {"error_code": self.code}}
        return {"type": "error", "error": {"type": kind, "message": self.message, **details}}

    def response(self, scope: Scope) -> JSONResponse:
        body = self.for_anthropic() if is_for_anthropic(scope) else self.for_openai()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(body, self.status, headers)


def is_for_anthropic(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/v1/messages")) or b"anthropic-version" in dict(scope["headers"])


def client_left() -> ApiError:
    """Only the metrics and the log see this status, which is nginx's."""
    return ApiError(499, "the client has left")


def stopped() -> ApiError:
    return ApiError(503, "the server has stopped before this request could finish")


def as_api_error(error: Exception) -> ApiError:
    """The engine's refusals get status 400. Any other error is logged, without its text, which may quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValueError | TypeError | IndexError):
        return ApiError(400, str(error), code="context_length_exceeded" if "model's context" in str(error) else None)
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("uvicorn.error").error("a request has failed with %s\n%s", type(error).__name__, where)
    status = 503 if isinstance(error, MemoryError | ConnectionError) else 500
    return ApiError(status, f"{type(error).__name__}: {error}")

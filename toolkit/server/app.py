"""Which route does what, and what every request passes through."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from .access import Access, AccessRules
from .catalog import Catalog
from .errors import ApiError, as_api_error, stopped
from .metrics import Metrics
from .records import Recorder
from .routes import Routes


def new_app(catalog: Catalog, rules: AccessRules, log: Callable[[str], None]) -> FastAPI:
    routes, metrics = Routes(catalog), Metrics(catalog.engines)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_api_route("/health", routes.health)
    app.add_api_route("/metrics", lambda: Response(metrics.text(), media_type="text/plain; version=0.0.4"))
    app.add_api_route("/v1/models", routes.models)
    app.add_api_route("/v1/models/{name:path}", routes.model)
    posts: dict[str, Callable[[Request], Awaitable[Response]]] = {
        "/v1/chat/completions": routes.chat,
        "/v1/completions": routes.complete,
        "/v1/responses": routes.respond,
        "/v1/responses/input_tokens": routes.count_response_tokens,
        "/v1/messages": routes.message,
        "/v1/messages/count_tokens": routes.count_message_tokens,
        "/v1/embeddings": routes.embed,
        "/v1/rerank": routes.rerank,
        "/v2/rerank": routes.rerank,
        "/tokenize": routes.tokenize,
    }
    for path, route in posts.items():
        app.add_api_route(path, _refusing(route), methods=["POST"])
    app.add_api_route("/v1/responses/{id_}", routes.stored_response, methods=["GET", "DELETE"])
    app.add_exception_handler(ApiError, lambda request, error: as_api_error(error).response(request.scope))
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(Access, rules=rules)
    if rules.origins:  # outside `Access`, since a browser asks first without the key
        app.add_middleware(CORSMiddleware, allow_origins=rules.origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Recorder, metrics=metrics, log=log)
    return app


def _refusing(route: Callable[[Request], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
    async def refusing(request: Request) -> Response:
        try:
            return await route(request)
        except asyncio.CancelledError:
            raise stopped() from None
        except Exception as error:
            raise as_api_error(error) from None

    return refusing


def _no_route(request: Request, error: Any) -> Response:
    problem = f"there is no route {request.method} {request.url.path[:200]}"
    response = ApiError(error.status_code, problem).response(request.scope)
    response.headers.update(error.headers or {})
    return response

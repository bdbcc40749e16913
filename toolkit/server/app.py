"""The routes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import Response

from graphswitch.engine.engine import Engine

from .access import Access
from .answers import Answer
from .bodies import ChatBody, CompletionBody, EmbeddingBody, each_of
from .choices import Choice
from .embeddings import Embedder
from .errors import ApiError, as_api_error, stopped
from .limits import MAX_SEQUENCES
from .metrics import Metrics, ResponseCounter
from .reading import BodyReader, check_connected, until_disconnected
from .starting import Client, start_chat, start_completion


def new_app(model: Engine | Embedder, name: str, keys: Sequence[str], is_local: bool, max_sequences: int) -> FastAPI:
    routes = _Routes(model, name, max_sequences)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_api_route("/health", routes.health)
    app.add_api_route("/metrics", lambda: Response(routes.metrics.text(), media_type="text/plain; version=0.0.4"))
    app.add_api_route("/v1/models", lambda: {"object": "list", "data": [routes.card(name)]})
    app.add_api_route("/v1/models/{name:path}", routes.card)
    app.add_api_route("/v1/chat/completions", routes.chat, methods=["POST"])
    app.add_api_route("/v1/completions", routes.complete, methods=["POST"])
    app.add_api_route("/v1/embeddings", routes.embed, methods=["POST"])
    app.add_exception_handler(ApiError, lambda _, error: as_api_error(error).response())
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(Access, keys=keys, is_local=is_local)
    app.add_middleware(ResponseCounter, metrics=routes.metrics)
    return app


def _no_route(request: Request, error: Any) -> Response:
    return ApiError(error.status_code, f"there is no route {request.method} {request.url.path[:200]}").response()


class _Routes:
    """Only the event loop touches the count of sequences in flight. Slow work runs in another thread."""

    def __init__(self, model: Engine | Embedder, name: str, max_sequences: int) -> None:
        self.metrics = Metrics(model if isinstance(model, Engine) else None)
        self._model, self._name, self._created = model, name, int(time.time())
        self._in_flight, self._max_sequences = 0, max_sequences
        self._bodies = BodyReader()
        self._image_lock = asyncio.Lock()

    def card(self, name: str) -> dict[str, Any]:
        if name != self._name:
            raise ApiError(
                404, f"there is no model {name[:200]!r} here; use {self._name!r}", "model", "model_not_found"
            )
        return {"id": name, "object": "model", "created": self._created, "owned_by": "graphswitch"}

    async def health(self) -> dict[str, str]:
        if isinstance(self._model, Engine) and (problem := self._model.problem) is not None:
            raise ApiError(503, problem)
        return {"status": "ok"}

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, start_chat)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, start_completion)

    async def embed(self, request: Request) -> Response:
        reserved = 0
        try:
            async with self._bodies.reading(request, EmbeddingBody) as body:
                self.card(body.model)
                if not isinstance(self._model, Embedder):
                    raise ApiError(400, f"{self._name} is not an embedding model", "model")
                reserved = self._reserve(1)
            answer, tokens = await self._model.answer(body, partial(check_connected, request))
        except asyncio.CancelledError:
            raise stopped() from None
        except Exception as error:
            raise as_api_error(error) from None
        finally:
            self._release(reserved)
        self.metrics.count_tokens(prompt=tokens, cached=0, new=0)
        return Response(answer, media_type="application/json")

    async def _generate(
        self, request: Request, body_class: Any, start: Callable[[Engine, Any, Client], Sequence[Choice]]
    ) -> Response:
        began, reserved = time.perf_counter(), 0
        try:
            async with self._bodies.reading(request, body_class) as body:
                self.card(body.model)
                if not isinstance(self._model, Engine):
                    raise ApiError(400, f"{self._name} only makes embeddings", "model")
                reserved = self._reserve(self._sequences_in(body))
                begin = partial(start, self._model, body)
                has_images = isinstance(body, ChatBody) and body.has_images
                if not has_images:
                    choices = await _while_connected(request, begin)
            if has_images:
                async with self._image_lock:  # a small file may decode to hundreds of megabytes
                    await check_connected(request)
                    choices = await _while_connected(request, begin)
        except (Exception, asyncio.CancelledError) as error:
            self._release(reserved)
            raise (as_api_error(error) if isinstance(error, Exception) else stopped()) from None
        return Answer(body, choices, self.metrics, began, on_end=partial(self._release, reserved))

    def _sequences_in(self, body: ChatBody | CompletionBody) -> int:
        limit = min(MAX_SEQUENCES, self._max_sequences)
        prompts = len(each_of("prompt", body.prompt, limit)) if isinstance(body, CompletionBody) else 1
        count = body.n * prompts
        if count > limit:
            raise ApiError(400, f"n times the number of prompts is {count:,}, but the limit is {limit}", "n")
        return count

    def _reserve(self, count: int) -> int:
        if self._in_flight + count > self._max_sequences:
            raise ApiError(
                503,
                f"the server is at its limit of {self._max_sequences:,} sequences; try again soon",
                code="overloaded",
            )
        self._in_flight += count
        return count

    def _release(self, count: int) -> None:
        self._in_flight -= count


async def _while_connected(request: Request, begin: Callable[[Client], Sequence[Choice]]) -> Sequence[Choice]:
    """Start a request in another thread, which gives up if the client leaves or the server stops."""
    client, watch = Client(request.state.client), asyncio.create_task(until_disconnected(request.receive))
    watch.add_done_callback(lambda _: setattr(client, "has_left", True))
    try:
        return await run_in_threadpool(begin, client)
    finally:
        watch.cancel()

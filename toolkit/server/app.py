"""The routes."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import Response

from graphswitch.serving.engine import Engine
from graphswitch.serving.requests import AS_MANY_AS_FIT
from graphswitch.serving.tools import read_tools

from .access import Access
from .answers import Answer
from .bodies import MOST_SEQUENCES, ChatBody, CompletionBody, EmbeddingBody, each_of, parsed, read_body
from .choices import ChatChoice, Choice, TextChoice
from .embeddings import Embedder
from .errors import ApiError, as_api_error
from .metrics import Counting, Metrics
from .scores import Spell

B = TypeVar("B", ChatBody, CompletionBody, EmbeddingBody)
_SMALL_BODY = 2**16  # bytes, which are parsed sooner than another thread could be asked to


def new_app(model: Engine | Embedder, name: str, key: str | None, is_local: bool, most_in_flight: int) -> FastAPI:
    routes = _Routes(model, name, most_in_flight)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_api_route("/health", lambda: {"status": "ok"})
    app.add_api_route("/metrics", lambda: Response(routes.metrics.text(), media_type="text/plain; version=0.0.4"))
    app.add_api_route("/v1/models", lambda: {"object": "list", "data": [routes.card(name)]})
    app.add_api_route("/v1/models/{name:path}", routes.card)
    app.add_api_route("/v1/chat/completions", routes.chat, methods=["POST"])
    app.add_api_route("/v1/completions", routes.complete, methods=["POST"])
    app.add_api_route("/v1/embeddings", routes.embed, methods=["POST"])
    app.add_exception_handler(ApiError, lambda _, error: as_api_error(error).response())
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(Access, key=key, is_local=is_local)
    app.add_middleware(Counting, metrics=routes.metrics)
    return app


def _no_route(request: Request, error: Any) -> Response:
    return ApiError(error.status_code, f"there is no route {request.method} {request.url.path[:200]}").response()


class _Routes:
    """Its counts belong to the event loop. Whatever may take long runs in another thread."""

    def __init__(self, model: Engine | Embedder, name: str, most_in_flight: int) -> None:
        self.metrics = Metrics(model if isinstance(model, Engine) else None)
        self._model, self._name, self._most, self._created = model, name, most_in_flight, int(time.time())
        self._in_flight = 0

    def card(self, name: str) -> dict[str, Any]:
        if name != self._name:
            raise ApiError(
                404, f"there is no model {name[:200]!r} here; use {self._name!r}", "model", "model_not_found"
            )
        return {"id": name, "object": "model", "created": self._created, "owned_by": "graphswitch"}

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, _chat)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, _complete)

    async def embed(self, request: Request) -> Response:
        self._take(1)
        try:
            body = await self._body(request, EmbeddingBody)
            if not isinstance(self._model, Embedder):
                raise ApiError(400, f"{self._name} is not an embedding model", "model")
            answer = await run_in_threadpool(self._model.answer, body)
        except Exception as error:
            raise as_api_error(error) from None
        finally:
            self._take(-1)
        self.metrics.count_tokens(answer["usage"]["prompt_tokens"], 0, 0)
        return Response(to_json(answer), media_type="application/json")

    async def _generate(
        self, request: Request, kind: Any, start: Callable[[Engine, Any], Sequence[Choice]]
    ) -> Response:
        """A request counts as one sequence from before its body is read, so that bodies too are bounded."""
        began, taken = time.perf_counter(), self._take(1)
        try:
            body = await self._body(request, kind)
            if not isinstance(self._model, Engine):
                raise ApiError(400, f"{self._name} only makes embeddings", "model")
            most = min(MOST_SEQUENCES, self._most)
            count = body.n * (len(each_of("prompt", body.prompt, most)) if kind is CompletionBody else 1)
            if count > most:
                raise ApiError(400, f"n times the number of prompts is {count:,}, but the limit is {most}", "n")
            taken += self._take(count - 1)
            choices = await run_in_threadpool(start, self._model, body)
        except BaseException as error:
            self._take(-taken)
            raise (as_api_error(error) if isinstance(error, Exception) else error) from None
        return Answer(body, choices, self.metrics, began, partial(self._take, -taken))

    async def _body(self, request: Request, kind: type[B]) -> B:
        data = await read_body(request)
        body = parsed(data, kind) if len(data) < _SMALL_BODY else await run_in_threadpool(parsed, data, kind)
        self.card(body.model)
        return body

    def _take(self, count: int) -> int:
        if count > 0 and self._in_flight + count > self._most:
            raise ApiError(
                503, f"the server is at its limit of {self._most:,} sequences; try again soon", code="overloaded"
            )
        self._in_flight += count
        return count


def _chat(engine: Engine, body: ChatBody) -> list[Choice]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    variables = body.chat_template_kwargs
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in str(engine.tokenizer.chat_template):
            raise ApiError(
                400, "reasoning_effort is not supported by this model", "reasoning_effort", "unsupported_parameter"
            )
        variables = variables | {"reasoning_effort": body.reasoning_effort}
    most = min(body.max_completion_tokens or body.max_tokens or AS_MANY_AS_FIT, AS_MANY_AS_FIT)
    each = body.params(most, logprobs=body.top_logprobs if body.logprobs else None)
    spell, tools = _spelling(engine, body.logprobs), read_tools(body.tools, body.tool_choice, body.parallel_tool_calls)
    return [ChatChoice(stream, spell) for stream in engine._chats(body.messages, each, tools, variables)]


def _complete(engine: Engine, body: CompletionBody) -> list[Choice]:
    prompts, scores = each_of("prompt", body.prompt, MOST_SEQUENCES), body.logprobs
    each = body.params(max(body.max_tokens, 1), logprobs=scores, prompt_logprobs=scores if body.echo else None)
    spell, streams = _spelling(engine, scores is not None), engine._streams(prompts, each)
    echoed = ["" if not body.echo else p if isinstance(p, str) else engine.tokenizer.decode(p) for p in prompts]
    return [TextChoice(stream, body, echoed[index // body.n], spell) for index, stream in enumerate(streams)]


def _spelling(engine: Engine, is_wanted: bool) -> Spell | None:
    """A token's own bytes, which may be part of a character."""
    if not is_wanted:
        return None
    loader = engine._open()
    vocabulary = loader.grammars.vocabulary(loader.read().target.decoder.vocab, loader.end_ids)
    return lambda id_: bytes(vocabulary.decode_bytes([id_]))

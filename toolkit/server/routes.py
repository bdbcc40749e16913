"""Each route: its body is read and translated, a model is given the work, and a protocol writes the answer."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar

from fastapi import Request
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from .answers import Answer
from .catalog import Catalog, Generator, Served
from .errors import ApiError, client_left, is_for_anthropic
from .limits import MAX_INPUTS, MAX_SEQUENCES
from .protocols.choices import ChatChoice
from .protocols.completions import ChatBody, CompletionBody, CompletionWriter
from .protocols.conversation import Conversation
from .protocols.fields import Body, Json, each_of
from .protocols.messages import MessagesWriter
from .protocols.messages_input import CountTokensBody, MessagesBody
from .protocols.responses import ResponsesWriter
from .protocols.responses_input import ResponsesBody
from .protocols.retrieval import EmbeddingBody, RerankBody
from .protocols.tokenize import TokenizeBody
from .protocols.writer import Usage, Writer
from .reading import BodyReader, check_connected, until_disconnected
from .retrieval.encoders import Embedder, Reranker
from .starting import Client, Replies, start_completion, start_replies, turn_of
from .store import ResponseStore

B = TypeVar("B", bound=Body)
S = TypeVar("S", bound=Served)
T = TypeVar("T")
_FEW_ENTRIES = 16  # writing so few is quicker than handing them to another thread


class _Exchange:
    """One request, from when its body has been read.

    Attributes:
        reading: holds its turn among the large bodies.
        places: holds its places among a model's sequences.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.client = request, Client(request.state.client)
        self.reading, self.places = AsyncExitStack(), ExitStack()

    def answer(self, writer: Writer, is_stream: bool) -> Answer:
        """It takes over the places."""
        return Answer(writer, is_stream, self.request.state.record, on_end=self.places.pop_all().close)

    async def in_thread(self, work: Callable[[Client], T]) -> T:
        """The work gives up if the client leaves or the server stops."""
        client, watch = Client(self.client.name), asyncio.create_task(until_disconnected(self.request.receive))
        watch.add_done_callback(lambda _: setattr(client, "has_left", True))
        try:
            return await run_in_threadpool(work, client)
        finally:
            watch.cancel()

    async def while_connected(self, work: Awaitable[T]) -> T:
        await self.reading.aclose()
        task, watch = asyncio.ensure_future(work), asyncio.create_task(until_disconnected(self.request.receive))
        try:
            await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise client_left()
            return task.result()
        finally:
            task.cancel()
            watch.cancel()


class Routes:
    """Slow work runs in another thread."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._bodies, self._store = catalog, BodyReader(), ResponseStore()
        self._max_per_request = min(MAX_SEQUENCES, catalog.max_sequences)
        self._image_lock = asyncio.Lock()

    async def health(self) -> Json:
        for engine in self._catalog.engines:
            if (problem := engine.problem) is not None:
                raise ApiError(503, problem)
        return {"status": "ok"}

    async def models(self, request: Request) -> Json:
        names, for_anthropic = self._catalog.names, is_for_anthropic(request.scope)
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]} if for_anthropic else {"object": "list"}
        return page | {"data": [self._catalog.card(name, for_anthropic) for name in names]}

    async def model(self, request: Request, name: str) -> Json:
        return self._catalog.card(name, is_for_anthropic(request.scope))

    async def chat(self, request: Request) -> Response:
        async with self._exchange(request, ChatBody) as (exchange, body):
            streams, _, token_bytes = await self._start(exchange, body.conversation())
            choices = [ChatChoice(stream, token_bytes) for stream in streams]
            return exchange.answer(CompletionWriter(body, choices), body.stream)

    async def complete(self, request: Request) -> Response:
        async with self._exchange(request, CompletionBody) as (exchange, body):
            prompts = len(each_of("prompt", body.prompt, self._max_per_request))
            generator = self._reserve(exchange, body, Generator, body.n * prompts)
            choices = await exchange.in_thread(partial(start_completion, generator, body))
            return exchange.answer(CompletionWriter(body, choices), body.stream)

    async def respond(self, request: Request) -> Response:
        async with self._exchange(request, ResponsesBody) as (exchange, body):
            messages = await exchange.in_thread(partial(self._messages_of, body))
            [stream], _, token_bytes = await self._start(exchange, body.conversation(messages))
            keep = partial(self._store.keep, exchange.client.name, messages) if body.store else lambda _: None
            return exchange.answer(ResponsesWriter(body, stream, token_bytes, keep), body.stream)

    async def stored_response(self, request: Request, id_: str) -> Response:
        if request.method == "DELETE":
            self._store.delete(request.state.client, id_)
            return _json({"id": id_, "object": "response", "deleted": True})
        if request.query_params.get("stream", "false") != "false":
            raise ApiError(400, "a stored response cannot be streamed", "stream", "unsupported_parameter")
        return Response(self._store.response(request.state.client, id_), media_type="application/json")

    async def count_response_tokens(self, request: Request) -> Response:
        async with self._exchange(request, ResponsesBody) as (exchange, body):
            messages = await exchange.in_thread(partial(self._messages_of, body))
            ids = await self._token_ids(exchange, body.conversation(messages))
            return _json({"object": "response.input_tokens", "input_tokens": len(ids)})

    async def message(self, request: Request) -> Response:
        async with self._exchange(request, MessagesBody) as (exchange, body):
            [stream], prompt_tokens, _ = await self._start(exchange, body.conversation())
            return exchange.answer(MessagesWriter(body, stream, prompt_tokens), body.stream)

    async def count_message_tokens(self, request: Request) -> Response:
        async with self._exchange(request, CountTokensBody) as (exchange, body):
            return _json({"input_tokens": len(await self._token_ids(exchange, body.conversation()))})

    async def tokenize(self, request: Request) -> Response:
        async with self._exchange(request, TokenizeBody) as (exchange, body):
            served, text = self._catalog.named(body.model), body.prompt or ""
            if (conversation := body.conversation()) is not None:
                ids = await self._token_ids(exchange, conversation)
            elif isinstance(served, Generator):
                self._reserve(exchange, body, Generator)
                ids = await exchange.in_thread(lambda _: served.engine.tokenize(text))
            else:
                self._reserve(exchange, body, type(served))
                ids = await exchange.while_connected(served.tokenize(text))
            limit = served.engine.context_length if isinstance(served, Generator) else served.max_tokens
            return _json({"count": len(ids), "max_model_len": limit, "tokens": ids})

    async def embed(self, request: Request) -> Response:
        async with self._exchange(request, EmbeddingBody) as (exchange, body):
            embedder, inputs = self._reserve(exchange, body, Embedder), each_of("input", body.input, MAX_INPUTS)
            vectors, tokens = await exchange.while_connected(embedder.embed(inputs, body.dimensions, body.truncate))
            request.state.record.usage = Usage(prompt=tokens)
            return await _json_of_many(body.answer(vectors, tokens), len(vectors))

    async def rerank(self, request: Request) -> Response:
        async with self._exchange(request, RerankBody) as (exchange, body):
            reranker, texts = self._reserve(exchange, body, Reranker), each_of("documents", body.texts, MAX_INPUTS)
            scores, tokens = await exchange.while_connected(reranker.score(body.query, texts, body.truncate))
            request.state.record.usage = Usage(prompt=tokens)
            return await _json_of_many(body.answer(scores, tokens), len(scores))

    @asynccontextmanager
    async def _exchange(self, request: Request, body_class: type[B]) -> AsyncIterator[tuple[_Exchange, B]]:
        exchange = _Exchange(request)
        async with exchange.reading:
            with exchange.places:
                body = await exchange.reading.enter_async_context(self._bodies.reading(request, body_class))
                self._catalog.named(body.model)
                request.state.record.model = body.model
                yield exchange, body

    def _reserve(self, exchange: _Exchange, body: Body, kind: type[S], sequences: int = 1) -> S:
        """Returns the model, which must be of that kind."""
        served = self._catalog.of_kind(body.model, kind)
        if sequences > (limit := self._max_per_request):
            raise ApiError(400, f"n times the number of prompts is {sequences:,}, but the limit is {limit}", "n")
        exchange.places.callback(self._catalog.reserve(served, sequences))
        return served

    async def _start(self, exchange: _Exchange, conversation: Conversation) -> Replies:
        return await self._with_conversation(exchange, conversation, start_replies)

    async def _token_ids(self, exchange: _Exchange, conversation: Conversation) -> list[int]:
        return (await self._with_conversation(exchange, conversation, turn_of)).token_ids

    async def _with_conversation(
        self, exchange: _Exchange, conversation: Conversation, work: Callable[[Generator, Conversation, Client], T]
    ) -> T:
        generator = self._reserve(exchange, conversation.sampling, Generator, conversation.n)
        if not conversation.has_images:
            return await exchange.in_thread(partial(work, generator, conversation))
        await exchange.reading.aclose()
        async with self._image_lock:  # a small file may decode to hundreds of megabytes
            await check_connected(exchange.request)
            return await exchange.in_thread(partial(work, generator, conversation))

    def _messages_of(self, body: ResponsesBody, client: Client) -> list[Json]:
        previous = body.previous_response_id
        earlier = [] if previous is None else self._store.messages(client.name, previous)
        return body.messages_after(earlier, partial(self._store.items, client.name))


def _json(value: Json) -> Response:
    return Response(to_json(value), media_type="application/json")


async def _json_of_many(value: Json, entries: int) -> Response:
    return _json(value) if entries <= _FEW_ENTRIES else await asyncio.to_thread(_json, value)

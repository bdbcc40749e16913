"""One turn of a conversation: its settings, and the stream of its reply."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from graphswitch.engine.delivery.job import Job, Stream
from graphswitch.engine.grammars import rule_of
from graphswitch.engine.loader import ModelLoader
from graphswitch.engine.params import ReplyParams, SamplingParams
from graphswitch.engine.processed import ids_in
from graphswitch.engine.prompts import is_processor_output
from graphswitch.engine.requests import context_of
from graphswitch.models.protocol import ModelSpec

from .grammar import grammar_for
from .prompt import chat_prompt
from .replies import Reply, ReplyReader
from .reply_format import ReplyFormat
from .tools import Tools


class ChatStream:
    """The parts of a reply, by `for` or `async for`. Closing it or dropping it cancels the request.

    Attributes:
        job: the request, for its tokens and their scores.
    """

    def __init__(self, stream: Stream, reader: ReplyReader) -> None:
        self.job: Job = stream.job
        self._stream, self._reader = stream, reader

    def reply(self) -> Reply:
        """Wait for the end, and return the whole. After `close`, it is what had been read."""
        for _ in self:
            pass
        return self._reader.whole

    def close(self) -> None:
        self._stream.close()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Reply:
        return self._reader.read(next(self._stream))

    async def __anext__(self) -> Reply:
        return self._reader.read(await anext(self._stream))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class ChatTurn(NamedTuple):
    """What to ask the engine, and how to read each reply."""

    prompt: Any
    tokens: int
    params: SamplingParams
    new_reader: Callable[[], ReplyReader]

    def read(self, stream: Stream) -> ChatStream:
        return ChatStream(stream, self.new_reader())


def prepare_chat(
    loader: ModelLoader, spec: ModelSpec, messages: Any, params: SamplingParams, tools: Tools, variables: Any
) -> ChatTurn:
    """`variables` go to the template."""
    prompt = chat_prompt(loader.encoder, messages, context_of(spec), loader.processor, tools.offered, variables)
    ids = ids_in(prompt.inputs) if is_processor_output(prompt.inputs) else prompt.inputs
    form = prompt.template.reply_format(with_calls=bool(tools.callable))
    reply_params = ReplyParams.of(params, prompt.template.end_ids(spec.vocab, with_calls=bool(tools.callable)))
    in_reasoning = prompt.template.is_in_reasoning(prompt.text)
    if params.grammar is not None:
        if tools.callable:
            raise ValueError("grammar cannot go with tools")
        form = ReplyFormat()
    elif (text_rule := rule_of(params)) is not None or tools.is_required or tools.is_strict:
        own_ends = loader.grammars.end_ids(loader.end_ids)
        other_ends = [id_ for id_ in reply_params.turn_end_ids if id_ not in own_ends]
        vocabulary = loader.grammars.vocabulary(spec.vocab, own_ends)
        grammar = grammar_for(form, tools, text_rule, in_reasoning, vocabulary, other_ends)
        reply_params = replace(reply_params, json_schema=None, regex=None, choices=(), grammar=grammar)
    reply_params = replace(reply_params, mark_ids=tuple(prompt.template.tokens_in(form.marks()).values()))
    return ChatTurn(prompt.inputs, len(ids), reply_params, partial(ReplyReader, form, tools, in_reasoning))

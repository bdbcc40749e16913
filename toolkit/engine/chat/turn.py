"""One turn of a conversation: its settings, and the stream of its reply."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from graphswitch.engine.delivery.job import Job, Stream
from graphswitch.engine.grammars import grammar_of
from graphswitch.engine.loader import ModelLoader
from graphswitch.engine.params import SamplingParams
from graphswitch.engine.processed import ids_in
from graphswitch.engine.prompts import is_processor_output
from graphswitch.engine.requests import context_of
from graphswitch.models.protocol import ModelSpec

from .prompt import chat_prompt
from .replies import Reply, ReplyReader
from .response_template import constrained, new_parser, response_template
from .tools import Tools

_PROMPT_END_TOKENS = 256  # the template begins the assistant's turn within these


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
    parser_for = partial(new_parser, loader.tokenizer, loader.tokenizer.decode(ids[-_PROMPT_END_TOKENS:]), tools)
    response = response_template(loader.tokenizer, loader.config, prompt.template, prompt.has_own_tools)
    if grammar_of(params) is not None or tools.is_required or tools.is_strict:
        vocabulary = loader.grammars.vocabulary(spec.vocab, loader.end_ids)
        params, response = constrained(params, tools, response, parser_for(response), vocabulary)
    elif tools.callable and "tool_calls" not in response["fields"]:
        raise ValueError("tool_choice cannot be auto, since this model's way to call tools is unknown; use required")
    if parser_for(response) is not None:  # the marks that a parser looks for may be special tokens
        params = replace(params, skip_special_tokens=False)
    return ChatTurn(prompt.inputs, len(ids), params, lambda: ReplyReader(parser_for(response), tools))

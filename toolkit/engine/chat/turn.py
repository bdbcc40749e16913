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
from .reasoning_limit import ReasoningLimit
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

    @property
    def token_ids(self) -> list[int]:
        return _ids_of(self.prompt)

    def read(self, stream: Stream) -> ChatStream:
        return ChatStream(stream, self.new_reader())


class TurnOptions(NamedTuple):
    """As `Engine.chat` takes them. `variables` go to the template."""

    tools: Tools
    variables: Any
    continues: bool
    max_reasoning_tokens: int | None


def prepare_chat(
    loader: ModelLoader, spec: ModelSpec, messages: Any, params: SamplingParams, options: TurnOptions
) -> ChatTurn:
    tools, variables, continues, budget = options
    context = context_of(spec)
    prompt = chat_prompt(loader.encoder, messages, context, loader.processor, tools.offered, variables, continues)
    ids = _ids_of(prompt.inputs)
    form = prompt.template.reply_format(with_calls=bool(tools.callable))
    reply_params = ReplyParams.of(params, prompt.template.end_ids(spec.vocab, with_calls=bool(tools.callable)))
    in_reasoning = prompt.template.is_in_reasoning(prompt.text)
    if budget is not None and form.reasoning is None:
        raise ValueError("this model does not reason, so it takes no budget for thinking; leave that out")
    if continues:
        if rule_of(params) is not None or tools.is_required or tools.is_strict:
            raise ValueError("a message cannot be continued under a schema, a grammar, or a required or strict tool")
        in_reasoning = _is_left_open(form, prompt.last_text)
        form = form._replace(reasoning=form.reasoning if in_reasoning else None, before_text=())
        reply_params = replace(reply_params, continues=True)
    if budget is not None and form.reasoning is not None and in_reasoning is not False:
        limit = ReasoningLimit(loader.encoder, form.reasoning, bool(in_reasoning), len(ids), budget)
        reply_params = replace(reply_params, logits_processors=(*params.logits_processors, limit))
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


def _ids_of(prompt: Any) -> list[int]:
    return list(ids_in(prompt) if is_processor_output(prompt) else prompt)


def _is_left_open(form: ReplyFormat, text: str) -> bool:
    """Whether a message has begun to reason, and not ended."""
    if form.reasoning is None:
        return False
    opening, closing = (mark.strip() for mark in form.reasoning)
    return text.lstrip().startswith(opening) and closing not in text

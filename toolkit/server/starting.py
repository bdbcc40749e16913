"""Turns a request's body into running sequences, once their work and their answer are known to be within the limits."""

from dataclasses import replace
from typing import NamedTuple, cast

from graphswitch.engine.chat.turn import ChatStream, ChatTurn
from graphswitch.engine.delivery.job import Stream
from graphswitch.engine.engine import Engine
from graphswitch.engine.params import SamplingParams
from graphswitch.engine.requests import AS_MANY_AS_FIT

from . import limits
from .catalog import Generator
from .errors import ApiError, client_left
from .protocols.choices import Choice, TextChoice, TextPrompt
from .protocols.completions import CompletionBody
from .protocols.conversation import Conversation
from .protocols.fields import Json, each_of
from .protocols.scores import TextOffsets, TokenBytes

_ONE_TOKEN = SamplingParams(1)
_INTERVAL_PER_STREAM, _MAX_INTERVAL = 0.004, 0.05  # seconds


class Client:
    """A request's sender. The event loop sets `has_left`, and the thread that starts the request checks it."""

    def __init__(self, name: str) -> None:
        self.name, self.has_left = name, False

    def check(self) -> None:
        if self.has_left:
            raise client_left()


class Replies(NamedTuple):
    """`token_bytes` is None unless log-probabilities were asked for."""

    streams: list[ChatStream]
    prompt_tokens: int
    token_bytes: TokenBytes | None


def turn_of(generator: Generator, conversation: Conversation, client: Client) -> ChatTurn:
    engine, n, alternatives = generator.engine, conversation.n, conversation.logprobs
    max_new_tokens = min(conversation.max_new_tokens or AS_MANY_AS_FIT, AS_MANY_AS_FIT)
    if alternatives is not None and conversation.max_new_tokens:
        limits.check_scores(n * min(max_new_tokens, engine.context_length), alternatives)
    elif alternatives is not None:
        max_new_tokens = limits.MAX_SCORES // (n * (1 + alternatives))
    more = {"logprobs": alternatives, "stop": conversation.stop, "adapter": generator.adapter}
    return engine.chat_turn(
        conversation.messages,
        conversation.sampling.params(client.name, max_new_tokens, **more, **conversation.constraint),
        tools=conversation.tools,
        tool_choice=conversation.tool_choice,
        parallel_tool_calls=conversation.parallel_tool_calls,
        chat_template_kwargs=conversation.chat_template_kwargs | _reasoning_variables(engine, conversation),
        continue_final_message=conversation.continue_final_message,
        max_reasoning_tokens=conversation.max_reasoning_tokens,
    )


def start_replies(generator: Generator, conversation: Conversation, client: Client) -> Replies:
    engine, turn = generator.engine, turn_of(generator, conversation, client)
    limits.check_prompt_tokens(conversation.n * turn.tokens)
    token_bytes = None if conversation.logprobs is None else engine.token_speller()
    streams = engine.stream_group([turn.prompt], _for_each_choice(turn.params, conversation.n), check=client.check)
    return Replies(list(map(turn.read, _paced(engine, streams))), turn.tokens, token_bytes)


def _reasoning_variables(engine: Engine, conversation: Conversation) -> Json:
    """The engine refuses a variable that the template does not use."""
    template, effort, thinks = str(engine.tokenizer.chat_template), conversation.reasoning_effort, conversation.thinks
    variables: Json = {}
    if effort is not None and "reasoning_effort" in template:
        variables["reasoning_effort"] = effort
    elif effort == "none":
        thinks = False
    elif effort is not None:
        problem = "reasoning_effort is not supported by this model; leave the effort out"
        raise ApiError(400, problem, "reasoning_effort", "unsupported_parameter")
    if thinks is False or (thinks and "enable_thinking" in template):
        variables["enable_thinking"] = thinks
    return variables


def start_completion(generator: Generator, body: CompletionBody, client: Client) -> list[Choice]:
    engine, top_logprobs, given = generator.engine, body.logprobs, each_of("prompt", body.prompt, limits.MAX_SEQUENCES)
    scores = {"logprobs": top_logprobs, "prompt_logprobs": top_logprobs if body.echo else None}
    params = body.params(
        client.name, max(body.max_tokens, 1), stop=body.stop, adapter=generator.adapter, **scores, **body.constraint()
    )
    rows, tokens = [], 0
    for prompt in given:
        client.check()
        rows.append(cast(list[int], list(engine.prepare(prompt, _ONE_TOKEN))))
        tokens += len(rows[-1])
        limits.check_prompt_tokens(body.n * tokens)
    token_bytes = None
    if top_logprobs is not None:
        new_tokens = len(rows) * min(body.max_tokens, engine.context_length)
        limits.check_scores(body.n * (new_tokens + (tokens if body.echo else 0)), top_logprobs)
        token_bytes = engine.token_speller()
    prompts = [
        _text_prompt(engine, prompt, ids, body.echo, token_bytes) for prompt, ids in zip(given, rows, strict=True)
    ]
    streams = _paced(engine, engine.stream_group(rows, _for_each_choice(params, body.n)))
    return [TextChoice(stream, body.max_tokens, prompts[i // body.n], token_bytes) for i, stream in enumerate(streams)]


def _paced(engine: Engine, streams: list[Stream]) -> list[Stream]:
    """An event takes CPU time from the model, so with many streams each event has several tokens."""
    for stream in streams:
        stream.interval = lambda: min(_INTERVAL_PER_STREAM * (engine.stats.running - 1), _MAX_INTERVAL)
    return streams


def _for_each_choice(params: SamplingParams, count: int) -> list[SamplingParams]:
    """Choice i has the request's seed plus i."""
    if params.seed is None:
        return [params] * count
    return [replace(params, seed=params.seed + index) for index in range(count)]


def _text_prompt(
    engine: Engine, given: str | list[int], ids: list[int], is_echoed: bool, token_bytes: TokenBytes | None
) -> TextPrompt:
    tokenizer = engine.tokenizer
    if not is_echoed:
        return TextPrompt(tokenizer, ids, echoed="", offsets=[])
    if isinstance(given, str):
        return TextPrompt(tokenizer, ids, given, [] if token_bytes is None else engine.token_offsets(given))
    offsets: list[int] = []
    if token_bytes is not None:
        offsets = TextOffsets(tokenizer, token_bytes, prompt=(), start=0, skips_special=False).of(ids)
    return TextPrompt(tokenizer, ids, tokenizer.decode(ids, clean_up_tokenization_spaces=False), offsets)

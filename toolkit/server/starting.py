"""Turns a request's body into running sequences, once their work and their answer are known to be within the limits."""

from dataclasses import replace
from typing import cast

from graphswitch.engine.engine import Engine
from graphswitch.engine.params import SamplingParams
from graphswitch.engine.requests import AS_MANY_AS_FIT

from . import limits
from .bodies import ChatBody, CompletionBody, each_of
from .choices import ChatChoice, Choice, TextChoice, TextPrompt
from .errors import ApiError, client_left
from .scores import TextOffsets, TokenBytes

_ONE_TOKEN = SamplingParams(1)


class Client:
    """A request's sender. The event loop sets `has_left`, and the thread that starts the request checks it."""

    def __init__(self, name: str) -> None:
        self.name, self.has_left = name, False

    def check(self) -> None:
        if self.has_left:
            raise client_left()


def start_chat(engine: Engine, body: ChatBody, client: Client) -> list[Choice]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    variables = body.chat_template_kwargs
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in str(engine.tokenizer.chat_template):
            raise ApiError(
                400, "reasoning_effort is not supported by this model", "reasoning_effort", "unsupported_parameter"
            )
        variables = variables | {"reasoning_effort": body.reasoning_effort}
    asked = [each for each in (body.max_completion_tokens, body.max_tokens) if each is not None]
    max_new_tokens = min([*asked, AS_MANY_AS_FIT])
    if body.logprobs and asked:
        limits.check_scores(body.n * min(max_new_tokens, engine.context_length), body.top_logprobs)
    elif body.logprobs:
        max_new_tokens = min(limits.MAX_SCORES // (body.n * (1 + body.top_logprobs)), max_new_tokens)
    params = body.params(client.name, max_new_tokens, logprobs=body.top_logprobs if body.logprobs else None)
    turn = engine.chat_turn(
        body.messages,
        params,
        tools=body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        chat_template_kwargs=variables,
    )
    limits.check_prompt_tokens(body.n * turn.tokens)
    token_bytes = engine.token_speller() if body.logprobs else None
    streams = engine.stream_group([turn.prompt], _for_each_choice(turn.params, body.n), check=client.check)
    return [ChatChoice(turn.read(stream), token_bytes) for stream in streams]


def start_completion(engine: Engine, body: CompletionBody, client: Client) -> list[Choice]:
    top_logprobs, given = body.logprobs, each_of("prompt", body.prompt, limits.MAX_SEQUENCES)
    params = body.params(
        client.name, max(body.max_tokens, 1), logprobs=top_logprobs, prompt_logprobs=top_logprobs if body.echo else None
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
    streams = engine.stream_group(rows, _for_each_choice(params, body.n))
    return [TextChoice(stream, body, prompts[index // body.n], token_bytes) for index, stream in enumerate(streams)]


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
    offsets = (
        []
        if token_bytes is None
        else TextOffsets(tokenizer, token_bytes, prompt=(), start=0, skips_special=False).of(ids)
    )
    return TextPrompt(tokenizer, ids, tokenizer.decode(ids, clean_up_tokenization_spaces=False), offsets)

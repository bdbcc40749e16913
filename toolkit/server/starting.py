"""Turns a request's body into running sequences, once their work and their answer are known to be within the limits."""

from dataclasses import replace
from functools import lru_cache

from graphswitch.engine.chat.tools import read_tools
from graphswitch.engine.chat.turn import ChatStream
from graphswitch.engine.engine import Engine
from graphswitch.engine.params import SamplingParams
from graphswitch.engine.requests import AS_MANY_AS_FIT

from . import limits
from .bodies import ChatBody, CompletionBody, each_of
from .choices import ChatChoice, Choice, TextChoice, TextPrompt
from .errors import ApiError, client_left
from .scores import Spell, TextOffsets


class Client:
    """Who has sent a request. The event loop says when they leave, and the thread that starts the request checks."""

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
    most = min([*asked, AS_MANY_AS_FIT])
    if body.logprobs and asked:
        limits.check_scores(body.n * min(most, engine._context()), body.top_logprobs)
    elif body.logprobs:
        most = min(limits.MAX_SCORES // (body.n * (1 + body.top_logprobs)), most)
    params = body.params(client.name, most, logprobs=body.top_logprobs if body.logprobs else None)
    turn = engine._chat_turn(
        body.messages, params, read_tools(body.tools, body.tool_choice, body.parallel_tool_calls), variables
    )
    limits.check_prompt_tokens(body.n * turn.tokens)
    spell = _spelling(engine) if body.logprobs else None
    streams = engine._streams([turn.prompt], _for_each_choice(turn.params, body.n), client.check)
    return [ChatChoice(ChatStream(stream, turn.new_reader()), spell) for stream in streams]


def start_completion(engine: Engine, body: CompletionBody, client: Client) -> list[Choice]:
    scores, given = body.logprobs, each_of("prompt", body.prompt, limits.MAX_SEQUENCES)
    params = body.params(
        client.name, max(body.max_tokens, 1), logprobs=scores, prompt_logprobs=scores if body.echo else None
    )
    rows, tokens = [], 0
    for prompt in given:
        client.check()
        rows.append(engine._ids_of(prompt))
        tokens += len(rows[-1])
        limits.check_prompt_tokens(body.n * tokens)
    spell = None
    if scores is not None:
        new_tokens = len(rows) * min(body.max_tokens, engine._context())
        limits.check_scores(body.n * (new_tokens + (tokens if body.echo else 0)), scores)
        spell = _spelling(engine)
    prompts = [_text_prompt(engine, prompt, ids, body.echo, spell) for prompt, ids in zip(given, rows, strict=True)]
    streams = engine._streams(rows, _for_each_choice(params, body.n))
    return [TextChoice(stream, body, prompts[index // body.n], spell) for index, stream in enumerate(streams)]


def _for_each_choice(params: SamplingParams, count: int) -> list[SamplingParams]:
    """The first has the request's own seed."""
    if params.seed is None:
        return [params] * count
    return [replace(params, seed=params.seed + index) for index in range(count)]


def _text_prompt(
    engine: Engine, given: str | list[int], ids: list[int], is_echoed: bool, spell: Spell | None
) -> TextPrompt:
    tokenizer = engine.tokenizer
    if not is_echoed:
        return TextPrompt(tokenizer, ids, "", [])
    if isinstance(given, str):
        return TextPrompt(tokenizer, ids, given, [] if spell is None else engine._open().encoder.starts_of(given))
    offsets = [] if spell is None else TextOffsets(tokenizer, spell, (), 0, skips_special=False).of(ids)
    return TextPrompt(tokenizer, ids, tokenizer.decode(ids, clean_up_tokenization_spaces=False), offsets)


def _spelling(engine: Engine) -> Spell:
    """A token's own bytes, which may be part of a character."""
    loader = engine._open()
    vocabulary = loader.grammars.vocabulary(loader.read().target.decoder.vocab, loader.end_ids)
    return lru_cache(maxsize=4096)(lambda id_: bytes(vocabulary.decode_bytes([id_])))

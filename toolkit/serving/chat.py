"""One turn of a conversation: its prompt, the grammar that its answer keeps to, and the reading of that answer."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from graphswitch.delivery.job import Job, Stream
from graphswitch.frontend.grammars import grammar_of, rule_of
from graphswitch.frontend.params import SamplingParams
from graphswitch.frontend.prompts import check_text
from graphswitch.models.parts import Decoder

from .messages import Message, as_text, read_messages, with_tools_in_words
from .replies import REASONING_FIELDS, Reply, ReplyReader
from .requests import context_of
from .served import Served
from .tools import ANY_TEXT, Tools, literal_rule, read_tools, text_until

_THINKING = {"open": "<think>", "close": "</think>"}
_JSON_CALLS: dict[str, Any] = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
_PROMPT_END = 256  # tokens, among which the template has begun the assistant's turn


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


def prepare_chat(
    served: Served, decoder: Decoder, messages: Any, params: SamplingParams, *options: Any
) -> tuple[Any, SamplingParams, Callable[[], ReplyReader]]:
    """The prompt, its settings, and what makes a reader. `options` are the last four arguments of `Engine.chat`."""
    if served.tokenizer is None:
        raise ValueError("this engine has no tokenizer; give it one, or give prompts as token ids")
    tools, (messages, images) = read_tools(*options[:3]), read_messages(messages)
    template = _template(served, bool(images), tools)
    if not (is_native := "tools" in template) and (tools.offered or any("tool_call_id" in m for m in messages)):
        messages = with_tools_in_words(messages, tools.offered)
    variables = _variables(served.tokenizer, options[3]) | {
        "tools": tools.offered if is_native and tools.offered else None
    }
    prompt = _prompt(served, context_of(decoder), template, messages, images, variables)
    ids = prompt["input_ids"][0] if images else prompt
    parse = partial(_parser, served.tokenizer, served.tokenizer.decode(ids[-_PROMPT_END:]), tools)
    response = _response_template(served, template, is_native)
    if grammar_of(params) is not None or tools.is_required or tools.is_strict:
        vocabulary = served.grammars.vocabulary(decoder.vocab, served.end_ids)
        params, response = _constrained(params, tools, response, parse(response), vocabulary)
    elif tools.callable and "tool_calls" not in response["fields"]:
        raise ValueError("tool_choice cannot be auto, since this model's way to call tools is unknown; use required")
    has_parser = parse(response) is not None
    params = replace(params, skip_special_tokens=params.skip_special_tokens and not has_parser)
    return prompt, params, lambda: ReplyReader(parse(response), tools)


def _template(served: Served, has_images: bool, tools: Tools) -> str:
    own = served.processor.chat_template if has_images else None
    if own is None and served.tokenizer.chat_template is None:
        raise ValueError("the tokenizer has no chat template; give the prompt as text")
    return str(own or served.tokenizer.get_chat_template(tools=tools.offered or None))


def _variables(tokenizer: Any, given: Any) -> dict[str, Any]:
    """They go to the template alone. One that was taken for an argument could bring a template of its own."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError("chat_template_kwargs must map names to values")
    taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations", "self"}
    if reserved := sorted(given.keys() & taken):
        raise ValueError(f"chat_template_kwargs may not set {reserved[0]}")
    return dict(given)


def _prompt(
    served: Served,
    context: int,
    template: str,
    messages: Sequence[Message],
    images: list[Any],
    variables: dict[str, Any],
) -> Any:
    """Token ids, or with images what the processor makes. A message that spells a control token stays text."""
    tokenizer = served.encoder.own()
    if not images and "'image'" not in template.replace('"', "'"):
        messages = list(map(as_text, messages))
    render = partial(tokenizer.apply_chat_template, messages, chat_template=template, add_generation_prompt=True)
    try:
        text = render(tokenize=False, **variables)
    except Exception as error:  # a template may raise anything
        raise ValueError(f"the chat template refuses these messages: {error}") from error
    check_text(text, context)
    if not images:
        is_offered = "sanitize_control_tokens" in inspect.signature(tokenizer.apply_chat_template).parameters
        options = {"sanitize_control_tokens": True} if is_offered and tokenizer.is_fast else {}
        return render(return_dict=False, tokenizer_kwargs={"verbose": False}, **options, **variables)
    spelt = (part.get("text", "") for message in messages for part in message["content"])
    if found := next((token for each in spelt for token in tokenizer.all_special_tokens if token in each), None):
        raise ValueError(f"in a conversation with images, no message may spell the control token {found}")
    return served.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")


def _response_template(served: Served, template: str, is_native: bool) -> dict[str, Any]:
    """The tokenizer's, or the one that transformers has for the model's type, or else what its chat template shows."""
    from transformers.cli.serving.utils import get_response_template

    own = get_response_template(served.tokenizer, served.config) if served.config is not None else None
    if own is not None and is_native:
        return dict(own)
    fields: dict[str, Any] = {"reasoning_content": _THINKING} if _THINKING["close"] in template else {}
    has_json_calls = not is_native or (_JSON_CALLS["open"] in template and "<function=" not in template)
    return _of_fields(fields | ({"tool_calls": _JSON_CALLS} if has_json_calls else {}))


def _of_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """With no anchor, `_parser` finds for itself whether the prompt has begun the reasoning."""
    return {"fields": fields | {"content": {"content": "text"}}}


def _reasoning_of(response: Mapping[str, Any]) -> dict[str, Any]:
    """That field alone, if plain text opens and closes it."""
    found = {name: field for name, field in response["fields"].items() if name in REASONING_FIELDS}
    return {name: each for name, each in found.items() if all(isinstance(each.get(end), str) for end in _THINKING)}


def _parser(tokenizer: Any, prompt_end: str, tools: Tools, response: Mapping[str, Any]) -> Any:
    """None if all the output is text."""
    fields = {name: field for name, field in response["fields"].items() if name != "tool_calls" or tools.callable}
    if not response.keys() & {"start_anchor", "start_anchor_pattern"}:
        if len(fields) == 1:
            return None
        begun = "".join(_begun(field, prompt_end.rstrip()) for field in _reasoning_of(response).values())
        response, prompt_end = {"start_anchor": "\0"}, f"\0{begun}"
    return tokenizer.get_response_parser({**response, "fields": fields}, prefix=prompt_end, tools=tools.offered or None)


def _begun(field: Mapping[str, str], prompt_end: str) -> str:
    """As much of the reasoning's marks as the prompt has written."""
    if prompt_end.endswith(field["close"].rstrip()):
        return field["open"] + field["close"]
    return field["open"] * prompt_end.endswith(field["open"].rstrip())


def _constrained(
    params: SamplingParams, tools: Tools, response: Mapping[str, Any], parser: Any, vocabulary: Any
) -> tuple[SamplingParams, dict[str, Any]]:
    """Settings under which the model may first reason freely, and how to read what it then says."""
    if params.grammar is not None:
        if tools.callable:
            raise ValueError("grammar cannot go with tools")
        return params, _of_fields({})
    fields, text, rules = _reasoning_of(response), rule_of(params), [tools.call_rules()] if tools.callable else []
    if tools.is_required:
        answer = 'call ("\\n" call)*' if tools.is_parallel else "call"
    elif tools.callable:
        if response["fields"].get("tool_calls", {}).get("close") != _JSON_CALLS["close"]:
            raise ValueError("with this model, strict tools and response formats need a tool_choice other than auto")
        opening, closing = (literal_rule(_JSON_CALLS[end], vocabulary) for end in ("open", "close"))
        rules += [f'rest: "\\n" call "\\n" {closing}', text_until("before", _JSON_CALLS["open"], vocabulary)]
        answer = f'{opening} rest ("\\n" {opening} rest)* | text' if text else f"(before rest)* {ANY_TEXT}"
        fields["tool_calls"] = _JSON_CALLS
    else:
        answer = "text"
    rules += [f"answer: {answer}", *([f"text: {text}"] if text else [])]
    lead, events = "", [] if parser is None else parser.initial_events
    for name, field in _reasoning_of(response).items():
        rules.append(text_until("thought", field["close"], vocabulary))
        told = [event["type"] for event in events if event["field"] == name]
        if "region_close" not in told:
            lead = (
                "thought /\\n{0,2}/" if told else f"({literal_rule(field['open'], vocabulary)} thought /\\n{{0,2}}/)?"
            )
    grammar = "\n".join([f"start: {lead} answer", *rules])
    return replace(params, json_schema=None, regex=None, choices=(), grammar=grammar), _of_fields(fields)

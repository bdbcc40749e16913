"""One turn of a conversation: its prompt, and the stream of its reply."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from torch.utils._pytree import tree_leaves

from graphswitch.delivery.job import Job, Stream
from graphswitch.frontend.grammars import grammar_of
from graphswitch.frontend.params import SamplingParams
from graphswitch.frontend.prompts import check_text
from graphswitch.models.parts import Decoder

from .loader import ModelLoader
from .messages import Message, as_text, read_messages, with_tools_in_words
from .replies import Reply, ReplyReader
from .requests import context_of
from .response_template import constrained, new_parser, response_template
from .tools import Tools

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
    loader: ModelLoader, decoder: Decoder, messages: Any, params: SamplingParams, tools: Tools, variables: Any
) -> tuple[Any, SamplingParams, Callable[[], ReplyReader]]:
    """The prompt, its settings, and a function that makes a reader for each reply. `variables` go to the template."""
    if loader.tokenizer is None:
        raise ValueError("this engine has no tokenizer; give it one, or give prompts as token ids")
    messages, images = read_messages(messages)
    template = _template(loader, bool(images), tools)
    if not (is_native := "tools" in template) and (tools.offered or any("tool_call_id" in m for m in messages)):
        messages = with_tools_in_words(messages, tools.offered)
    variables = _checked_variables(loader.tokenizer, variables)
    variables["tools"] = tools.offered if is_native and tools.offered else None
    prompt = _prompt(loader, context_of(decoder), template, messages, images, variables)
    ids = prompt["input_ids"][0] if images else prompt
    parse = partial(new_parser, loader.tokenizer, loader.tokenizer.decode(ids[-_PROMPT_END:]), tools)
    response = response_template(loader.tokenizer, loader.config, template, is_native)
    if grammar_of(params) is not None or tools.is_required or tools.is_strict:
        vocabulary = loader.grammars.vocabulary(decoder.vocab, loader.end_ids)
        params, response = constrained(params, tools, response, parse(response), vocabulary)
    elif tools.callable and "tool_calls" not in response["fields"]:
        raise ValueError("tool_choice cannot be auto, since this model's way to call tools is unknown; use required")
    has_parser = parse(response) is not None
    params = replace(params, skip_special_tokens=params.skip_special_tokens and not has_parser)
    return prompt, params, lambda: ReplyReader(parse(response), tools)


def _template(loader: ModelLoader, has_images: bool, tools: Tools) -> str:
    own = loader.processor.chat_template if has_images else None
    if own is None and loader.tokenizer.chat_template is None:
        raise ValueError("the tokenizer has no chat template; give the prompt as text")
    return str(own or loader.tokenizer.get_chat_template(tools=tools.offered or None))


def _checked_variables(tokenizer: Any, given: Any) -> dict[str, Any]:
    """None may be named as an argument of `apply_chat_template`, through which a caller could swap the template."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError("chat_template_kwargs must map names to values")
    taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations", "self"}
    if reserved := sorted(given.keys() & taken):
        raise ValueError(f"chat_template_kwargs may not set {reserved[0]}")
    return dict(given)


def _prompt(
    loader: ModelLoader,
    context: int,
    template: str,
    messages: Sequence[Message],
    images: list[Any],
    variables: dict[str, Any],
) -> Any:
    """Token ids, or with images what the processor makes. A spelt-out control token stays text, or is refused."""
    tokenizer = loader.encoder.own()
    if not images and "'image'" not in template.replace('"', "'"):
        messages = list(map(as_text, messages))
    render = partial(tokenizer.apply_chat_template, messages, chat_template=template, add_generation_prompt=True)
    try:
        text = render(tokenize=False, **variables)
    except Exception as error:  # a template may raise anything
        raise ValueError(f"the chat template refuses these messages: {error}") from error
    check_text(text, context)
    is_offered = "sanitize_control_tokens" in inspect.signature(tokenizer.apply_chat_template).parameters
    options = {"sanitize_control_tokens": True} if is_offered and tokenizer.is_fast and not images else {}
    if not options and (found := _control_token_in(messages, tokenizer)):
        when = "in a conversation with images" if images else "with a slow tokenizer or transformers before 5.20"
        raise ValueError(f"{when}, no message may spell the control token {found}")
    if not images:
        return render(return_dict=False, tokenizer_kwargs={"verbose": False}, **options, **variables)
    return loader.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")


def _control_token_in(messages: Sequence[Message], tokenizer: Any) -> str | None:
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    text = "\0".join(leaf for leaf in tree_leaves(messages) if isinstance(leaf, str))
    return next((token for token in (*tokenizer.all_special_tokens, *added) if token in text), None)

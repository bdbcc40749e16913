"""The one place where messages become a prompt, for the engine's methods, the commands and the server."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from graphswitch.engine.prompts import PrivateTokenizer, check_text

from .images import decode_images
from .messages import Message, read_messages
from .template import ChatTemplate

_MAX_PIXEL_VALUES = 2**28


class ChatPrompt(NamedTuple):
    """A conversation as the model takes it.

    Attributes:
        inputs: token ids, or with images what the processor makes.
        last_text: that of the last message.
    """

    inputs: Any
    text: str
    template: ChatTemplate
    last_text: str


def chat_prompt(
    encoder: PrivateTokenizer,
    messages: Any,
    context: int,
    get_processor: Callable[[], Any],
    tools: Sequence[Mapping[str, Any]] = (),
    variables: Any = None,
    continues: bool = False,
) -> ChatPrompt:
    """Each message, tool and past call is in the prompt, as plain text, or else this raises ValueError.

    `get_processor` is called only if there are images, and raises if the model takes none. With `continues`, the
    prompt ends within the last message.
    """
    if (tokenizer := encoder.shared) is None:
        raise ValueError("this engine has no tokenizer; give it one, or give prompts as token ids")
    messages, images = read_messages(messages)
    processor = get_processor() if images else None
    source = _source(tokenizer, processor, tools)
    variables = _checked_variables(tokenizer, source, {} if variables is None else variables)
    template = _template(encoder, source, variables)
    layout = template.layout_for(messages, tools, variables)
    ending = _open_ending(messages[-1]) if continues else {}
    text = template.render(layout, messages, tools, **ending, **variables)
    last_text = "".join(part.get("text", "") for part in messages[-1]["content"])
    check_text(text, context, encoder.count)
    can_escape = not images and _can_escape_control_tokens(tokenizer)
    _refuse_control_tokens(tokenizer, [messages, tools, variables], can_escape, bool(images))
    if processor is not None:
        process = partial(processor, add_special_tokens=False, return_tensors="pt")
        images = decode_images(images)
        one_image_text = template.render(layout, [{"role": "user", "content": [{"type": "image"}]}], (), **variables)
        if len(images) > 1:
            each_alone = (process(text=[one_image_text], images=[[image]]) for image in images)
            _check_images_fit(each_alone, encoder.count(one_image_text), context)
        return ChatPrompt(process(text=[text], images=[images]), text, template, last_text)
    options: dict[str, Any] = {"tokenize": True, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
    if can_escape:
        options["sanitize_control_tokens"] = True
    with encoder.borrowed(text) as borrowed:
        ids = template.render(layout, messages, tools, tokenizer=borrowed, **ending, **options, **variables)
    return ChatPrompt(ids, text, template, last_text)


def _open_ending(last: Message) -> dict[str, Any]:
    if last["role"] != "assistant" or "tool_calls" in last:
        raise ValueError("to be continued, the last message must be the assistant's, and have no tool calls")
    return {"continue_final_message": True, "add_generation_prompt": False}


def _template(encoder: PrivateTokenizer, source: str, variables: Mapping[str, Any]) -> ChatTemplate:
    """What has been learnt is kept, unless the template needs the request's variables to render anything."""
    tokenizer = encoder.shared
    known: dict[object, ChatTemplate] = encoder.chat_templates
    if (key := (source, tokenizer.eos_token)) not in known:
        known[key] = ChatTemplate(tokenizer, source, {})
    return ChatTemplate(tokenizer, source, variables) if variables and not known[key].renders else known[key]


def _check_images_fit(each_alone: Iterable[Any], tokens_around: int, context: int) -> None:
    """A processor may scale a tiny image up to 50 MB, so they are measured one at a time before all are held."""
    tokens = values = 0
    for inputs in each_alone:
        tokens += inputs["input_ids"].numel() - tokens_around
        values += inputs["pixel_values"].numel()
        if tokens >= context:
            raise ValueError(
                f"the images have over {tokens:,} tokens but the model's context is {context:,}; send fewer"
            )
        if values > _MAX_PIXEL_VALUES:
            raise ValueError(
                f"the model's processor makes over {_MAX_PIXEL_VALUES:,} values of these images; send fewer"
            )


def _source(tokenizer: Any, processor: Any, tools: Sequence[Any]) -> str:
    if template := getattr(processor, "chat_template", None):
        return str(template)
    if tokenizer.chat_template is None:
        raise ValueError("the tokenizer has no chat template; give the prompt as text")
    return str(tokenizer.get_chat_template(tools=list(tools) or None))


def _checked_variables(tokenizer: Any, template: str, given: Any) -> dict[str, Any]:
    """No variable may have the name of an argument of `apply_chat_template`, or a caller could swap the template."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError("chat_template_kwargs must map names to values")
    taken = {
        *_arguments_of(type(tokenizer).apply_chat_template),
        "messages",
        "conversations",
        "calls",
        "layout",
        "tokenizer",
    }
    if reserved := sorted(given.keys() & taken):
        raise ValueError(f"chat_template_kwargs may not set {reserved[0]}")
    unused = given.keys() - set(re.findall(r"\w+", template)) if given else set()
    if given.get("enable_thinking") is False and "think" not in template.lower():  # the model never thinks
        unused.discard("enable_thinking")
    if unused:
        raise ValueError(f"{min(unused)[:64]} is not supported by this model's chat template; leave it out")
    return dict(given)


@cache
def _arguments_of(method: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(method).parameters)


def _can_escape_control_tokens(tokenizer: Any) -> bool:
    is_offered = "sanitize_control_tokens" in _arguments_of(type(tokenizer).apply_chat_template)
    return is_offered and bool(tokenizer.is_fast)


def _refuse_control_tokens(tokenizer: Any, given: Any, can_escape: bool, has_images: bool) -> None:
    """A control token that is spelt out must stay text. transformers can see to that in values, but not in keys."""
    text = "\0".join(string for string, is_key in _strings_in(given) if is_key or not can_escape)
    if not re.search(r"[^\w\0]", text):  # a control token is no plain word
        return
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    if found := next((token for token in (*tokenizer.all_special_tokens, *added) if token in text), None):
        if can_escape:
            raise ValueError(f"no name of a field or an argument may spell the control token {found}")
        when = "in a conversation with images" if has_images else "with a slow tokenizer or transformers before 5.20"
        raise ValueError(f"{when}, no message may spell the control token {found}")


def _strings_in(value: Any) -> Iterator[tuple[str, bool]]:
    """Each string in nested dicts and lists, and whether it is a key."""
    if isinstance(value, str):
        yield value, False
    elif isinstance(value, Mapping):
        yield from ((str(key), True) for key in value)
        yield from _strings_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings_in(item)

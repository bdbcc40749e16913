"""Prompts, as text, chat messages or token ids, into token ids."""

import copy
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from . import checks

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
LONGEST_CONTEXT = 2**24  # for a model that states none
_MOST_CHARACTERS = 100  # for each token of the context; longer text is refused without being tokenised


def is_processor_output(prompt: Any) -> bool:
    """A tokenizer's output counts too."""
    return isinstance(prompt, Mapping) and "input_ids" in prompt


def as_list(prompts: Any) -> list[Any]:
    """One prompt counts as a list of one."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str) or is_processor_output(prompts):
        return [prompts]
    if isinstance(prompts, bytes | Mapping) or not hasattr(prompts, "__iter__"):
        raise TypeError(f"prompts must be a list of strings, id lists or chats, but is {reprlib.repr(prompts)}")
    prompts = list(prompts)
    is_one = prompts and isinstance(prompts[0], Integral | Mapping) and not is_processor_output(prompts[0])
    return [prompts] if is_one else prompts


class PrivateTokenizer:
    """Calling a tokenizer sets its truncation and padding for every thread. So text goes through a copy of the user's.

    The copy is made again when tokens are added to the original, or its way of adding special ones is changed.
    """

    def __init__(self, shared: Any) -> None:
        self.shared = shared
        self._copy: Any = None
        self._state: object = None

    def ids_of(self, text: str, adds_special_tokens: bool) -> list[int]:
        ids: list[int] = self.own()(text, add_special_tokens=adds_special_tokens, verbose=False)["input_ids"]
        return ids

    def own(self) -> Any:
        tokenizer = self.shared
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
            return tokenizer
        ending = backend.post_processor and backend.post_processor.__getstate__()
        state = len(backend.get_added_tokens_decoder()), ending, tokenizer.split_special_tokens
        if state != self._state:
            self._copy, self._state = copy.deepcopy(tokenizer), state
        return self._copy


def check_text(text: str, context: int) -> None:
    if len(text) > _MOST_CHARACTERS * context:
        raise ValueError(f"the prompt has {len(text):,} characters but the model's context is {context:,} tokens")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start:,}; convert it first") from None


def check_length(tokens: int, context: int) -> None:
    if tokens >= context:
        raise ValueError(f"the prompt has {tokens:,} tokens but the model's context is {context:,}; shorten it")


def encode(prompt: Any, tokenizer: PrivateTokenizer, context: int) -> list[int]:
    """Text is continued as it is. Messages go through the chat template."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise TypeError(f"a prompt is a string, a list of token ids or a list of messages, not {reprlib.repr(prompt)}")
    if not prompt:
        raise ValueError("the prompt is empty; give some text or a token")
    if isinstance(prompt, str) or isinstance(prompt[0], Mapping):
        if tokenizer.shared is None:
            raise ValueError("this engine has no tokenizer; give it one, or give prompts as token ids")
        text = prompt if isinstance(prompt, str) else _chat(prompt, tokenizer.shared)
        check_text(text, context)
        prompt = tokenizer.ids_of(text, adds_special_tokens=isinstance(prompt, str))
        if not prompt:
            raise ValueError("the prompt has no tokens; give some text")
    check_length(len(prompt), context)
    return list(checks.token_ids("the prompt", prompt, context))


def _chat(messages: Sequence[Any], tokenizer: Any) -> str:
    for index, message in enumerate(messages, 1):
        has_text = isinstance(message, Mapping) and (isinstance(message.get("content"), str) or "tool_calls" in message)
        if not has_text or not isinstance(message.get("role"), str):
            raise ValueError(
                f"message {index} needs a 'role' and a 'content', both text, but is {reprlib.repr(message)}"
            )
    if tokenizer.chat_template is None:
        raise ValueError("the tokenizer has no chat template; give the prompt as text")
    try:
        text: str = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise ValueError(f"the chat template refuses these messages: {error}") from error
    return text

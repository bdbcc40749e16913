"""The kinds of prompt, and text into token ids."""

import copy
import reprlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from . import checks

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
MAX_CONTEXT_LENGTH = 2**24  # for a model that states none
_MAX_CHARACTERS = 32  # for each token of the context; longer text is refused without being tokenised
_PIECE = 2**15  # characters, which are tokenised in some 20 ms
_TOKENS_AT_A_CUT = 64  # the most that cutting a text in two is taken to add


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


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


@dataclass
class _Copy:
    lock: threading.Lock = field(default_factory=threading.Lock)
    tokenizer: Any = None
    state: object = None


class PrivateTokenizer:
    """Calling a tokenizer sets its truncation and padding for every thread. So text goes through a copy of the user's.

    Long texts have a copy of their own, so that a short one never waits for them. A copy is made again when tokens are
    added to the original, or its way of adding special ones is changed.
    """

    def __init__(self, shared: Any) -> None:
        self.shared = shared
        self.chat_templates: dict[object, Any] = {}  # what has been learnt of each
        self._for_short, self._for_long = _Copy(), _Copy()

    def ids_of(self, text: str) -> list[int]:
        with self.borrowed(text) as own:
            ids: list[int] = own(text, verbose=False)["input_ids"]
        return ids

    def starts_of(self, text: str) -> list[int]:
        """Where each of `ids_of` begins in the text. A token that the tokenizer adds takes no room."""
        with self.borrowed(text) as own:
            spans = own(text, verbose=False, return_offsets_mapping=True)["offset_mapping"]
        starts, reached = [], 0
        for start, end in spans:
            starts.append(start if start > reached + 1 else reached)  # a span may leave out the token's leading space
            reached = max(reached, end)
        return starts

    def count(self, piece: str) -> int:
        with self.borrowed(piece) as own:
            return len(own(piece, add_special_tokens=False, verbose=False)["input_ids"])

    @contextmanager
    def borrowed(self, text: str) -> Iterator[Any]:
        """A tokenizer for that text, which no other thread uses meanwhile."""
        private = self._for_long if len(text) > _PIECE else self._for_short
        with private.lock:
            if (backend := getattr(self.shared, "backend_tokenizer", None)) is None:
                yield self.shared
                return
            ending = backend.post_processor and backend.post_processor.__getstate__()
            specials = self.shared.split_special_tokens, self.shared.special_tokens_map
            if (state := (len(backend.get_added_tokens_decoder()), ending, specials)) != private.state:
                private.tokenizer, private.state = copy.deepcopy(self.shared), state
                private.tokenizer.model_max_length = MAX_CONTEXT_LENGTH  # we check lengths, so it need not warn
            yield private.tokenizer


def max_characters(context: int) -> int:
    return max(_MAX_CHARACTERS * context, 2 * _PIECE)


def check_text(text: str, context: int, count: Callable[[str], int]) -> None:
    """Refuse text that is far too long before it is tokenised whole, which takes over 100 bytes for each character."""
    if len(text) > max_characters(context):
        raise ValueError(f"the prompt has {len(text):,} characters but the model's context is {context:,} tokens")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start:,}; convert it first") from None
    if len(text) <= max(context // 4, 2 * _PIECE):  # a character has at most four tokens
        return
    tokens = 0
    for start in range(0, len(text), _PIECE):
        tokens += count(text[start : start + _PIECE]) - _TOKENS_AT_A_CUT
        if tokens >= context:
            raise ValueError(
                f"the prompt has over {tokens:,} tokens but the model's context is {context:,}; shorten it"
            )


def check_length(tokens: int, context: int) -> None:
    if tokens >= context:
        raise ValueError(f"the prompt has {tokens:,} tokens but the model's context is {context:,}; shorten it")


def encode(prompt: Any, tokenizer: PrivateTokenizer, context: int) -> list[int]:
    """The checked ids of text that is to be continued, or of a list of ids."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise TypeError(f"a prompt is a string, a list of token ids or a list of messages, not {reprlib.repr(prompt)}")
    if not prompt:
        raise ValueError("the prompt is empty; give some text or a token")
    if isinstance(prompt, str):
        if tokenizer.shared is None:
            raise ValueError("this engine has no tokenizer; give it one, or give prompts as token ids")
        check_text(prompt, context, tokenizer.count)
        if not (prompt := tokenizer.ids_of(prompt)):
            raise ValueError("the prompt has no tokens; give some text")
    check_length(len(prompt), context)
    return list(checks.token_ids("the prompt", prompt, context))

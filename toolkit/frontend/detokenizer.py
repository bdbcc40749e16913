"""Tokens into text, as they come."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenizers.decoders import DecodeStream


class IncrementalDetokenizer:
    """Holds back the bytes of an unfinished character, and text that may turn out to be a stop string.

    Attributes:
        has_stopped: a stop string has appeared, and the text before it has been given out.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str] = ()) -> None:
        self.has_stopped = False
        self._backend, self._stops = getattr(tokenizer, "backend_tokenizer", None), stops
        self._decode = partial((tokenizer if self._backend is None else self._backend).decode, skip_special_tokens=True)
        self._stream = DecodeStream(skip_special_tokens=True)
        self._decoded: list[int] = []  # the tokens of the last text, as context for the next
        self._pending: list[int] = []  # those that have given no text yet
        self._held = ""

    def add(self, token: int) -> str:
        self._pending.append(token)
        if not (text := self._next_text(token)):
            return ""
        self._decoded, self._pending = self._pending, []
        return self._release(text, is_last=False)

    def end(self) -> str:
        return "" if self.has_stopped else self._release(self._pending_text(), is_last=True)

    def _next_text(self, token: int) -> str | None:
        if self._backend is None:  # a tokenizer written in Python
            return None if (text := self._pending_text()).endswith("\ufffd") else text
        try:
            return self._stream.step(self._backend, token)
        except Exception:  # a bare one: with byte fallback, a stray byte spoils the characters before it
            self._stream = DecodeStream(self._pending, skip_special_tokens=True)
            return self._pending_text()

    def _pending_text(self) -> str:
        before, whole = map(self._decode, (self._decoded, self._decoded + self._pending))
        text: str = whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)
        return text

    def _release(self, text: str, is_last: bool) -> str:
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)]
        starts = range(len(text) if self._stops and not is_last else 0)
        safe = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]

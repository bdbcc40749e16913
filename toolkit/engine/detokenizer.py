"""Tokens into text, as they come."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

_UNFINISHED = "\ufffd"
_CONTEXT, _MAX_PENDING = 8, 16  # tokens; a character has at most four
_MARKS = range(0xD800, 0xE000)  # surrogates, which no text holds, stand for the special tokens in stop strings
_WITHOUT_MARKS = dict.fromkeys(_MARKS)


class IncrementalDetokenizer:
    """Holds back the bytes of an unfinished character, and text that may turn out to be a stop string.

    The text goes on from the prompt's, so it may begin with a space. Each token takes a bounded time.

    Attributes:
        stop_string: the one that has appeared, once the text before it has been given out.
    """

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[str] = (),
        prompt: Sequence[int] = (),
        skips_special: bool = True,
        kept: Sequence[int] = (),
    ) -> None:
        """`kept` are special tokens that are never skipped."""
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._stops = {stop: stop for stop in stops}  # by how each may appear in the text
        self._skips_special, self._kept = skips_special, set(kept)
        self._backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._context = self._end_of(prompt)  # the tokens of the last text, on which the next may depend
        self._given: str = self._decode(self._context)  # what has been given out of those
        self._pending: list[int] = []  # tokens that have given no text yet
        self._marks: dict[int, str] = {}
        self._held = ""

    @property
    def has_stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, token: int) -> str:
        return self._release(self._mark_of(token) or self._next_text(token), is_last=False)

    def end(self) -> str:
        return "" if self.has_stopped else self._release(self._pending_text(), is_last=True)

    def _decode(self, tokens: Sequence[int]) -> str:
        if not self._skips_special or self._kept.isdisjoint(tokens):
            return str(self._backend.decode(tokens, skip_special_tokens=self._skips_special))
        shown = [token for token in tokens if token in self._kept or not self._is_special(token)]
        return str(self._backend.decode(shown, skip_special_tokens=False))

    def _is_special(self, token: int) -> bool:
        skipped, shown = (self._backend.decode([token], skip_special_tokens=flag) for flag in (True, False))
        return bool(skipped != shown)

    def _end_of(self, prompt: Sequence[int]) -> list[int]:
        """Its last tokens that make whole characters."""
        last = list(islice((token for token in reversed(prompt) if self._decode([token])), _CONTEXT))[::-1]
        endings = (last[start:] for start in reversed(range(len(last))))
        return next((ending for ending in endings if _UNFINISHED not in self._decode(ending)), [])

    def _mark_of(self, token: int) -> str | None:
        """A special token has no text, but a stop string may name it."""
        if self._stops and token not in self._marks and not self._decode([token]):
            name, mark = self._tokenizer.convert_ids_to_tokens(token), chr(_MARKS[len(self._marks) % len(_MARKS)])
            if name and (marked := {key.replace(name, mark): stop for key, stop in self._stops.items() if name in key}):
                self._marks[token] = mark
                self._stops |= marked
        return self._marks.get(token)

    def _next_text(self, token: int) -> str:
        self._pending.append(token)
        if not (text := self._pending_text()) and self._given:
            self._pending.pop()
            return ""
        if text and not text.endswith(_UNFINISHED):
            self._context, self._pending = self._pending, []
            self._given = self._decode(self._context)
            return text
        if len(self._pending) < _MAX_PENDING:
            return ""
        # Only the last character can still change.
        self._context, self._pending = self._pending[-_CONTEXT:-1], [token]
        self._given = self._decode(self._context + self._pending)[:-1]
        return text[:-1]

    def _pending_text(self) -> str:
        """With byte fallback, a stray byte spoils the characters before it, which have been given out."""
        whole: str = self._decode(self._context + self._pending)
        return whole[len(self._given) :] if whole.startswith(self._given) else self._decode(self._pending)

    def _release(self, text: str, is_last: bool) -> str:
        text = self._held + text
        if found := [(at, stop) for key, stop in self._stops.items() if (at := text.find(key)) >= 0]:
            (end, self.stop_string), self._held = min(found), ""
            return text[:end].translate(_WITHOUT_MARKS)
        safe = len(text)  # up to the first place where a stop string may be beginning
        if self._stops and not is_last:
            safe = next((at for at in range(safe) if any(stop.startswith(text[at:]) for stop in self._stops)), safe)
        self._held = text[safe:]
        return text[:safe].translate(_WITHOUT_MARKS)

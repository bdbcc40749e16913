"""Log-probabilities in the two shapes that OpenAI has for them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from graphswitch.engine.detokenizer import IncrementalDetokenizer

_MIN_LOGPROB = -9999.0  # JSON has no infinity

TokenBytes = Callable[[int], bytes]


class ScoredToken(NamedTuple):
    id: int
    logprob: float | None  # None for a prompt's first token
    top_logprobs: dict[int, float] | None


def scored(
    ids: Sequence[int], logprobs: Sequence[float | None] | None, top_logprobs: Sequence[Any] | None
) -> list[ScoredToken]:
    return [ScoredToken(*fields) for fields in zip_longest(ids, logprobs or (), top_logprobs or ())]


def for_chat(tokens: Iterable[ScoredToken], token_bytes: TokenBytes) -> dict[str, Any]:
    def entry(id_: int, logprob: Any) -> dict[str, Any]:
        data = token_bytes(id_)
        return {"token": _token_text(data), "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}

    def with_alternatives(token: ScoredToken) -> dict[str, Any]:
        alternatives = [entry(id_, logprob) for id_, logprob in (token.top_logprobs or {}).items()]
        return entry(token.id, token.logprob) | {"top_logprobs": alternatives}

    content = (with_alternatives(token) for token in tokens)  # each is made only as it is serialised
    return {"content": content, "refusal": None}


def for_completion(tokens: Sequence[ScoredToken], token_bytes: TokenBytes, offsets: list[int]) -> dict[str, Any]:
    def top_logprobs(token: ScoredToken) -> dict[str, float] | None:
        """With the token itself among them."""
        if token.logprob is None:
            return None
        by_id = (token.top_logprobs or {}) | {token.id: token.logprob}
        return {_token_text(token_bytes(id_)): max(logprob, _MIN_LOGPROB) for id_, logprob in by_id.items()}

    return {
        "tokens": [_token_text(token_bytes(token.id)) for token in tokens],
        "token_logprobs": [None if token.logprob is None else max(token.logprob, _MIN_LOGPROB) for token in tokens],
        "top_logprobs": [top_logprobs(token) for token in tokens],
        "text_offset": offsets,
    }


class TextOffsets:
    """Where each next token begins in a text, found by making the text as the engine does."""

    def __init__(
        self, tokenizer: Any, token_bytes: TokenBytes, prompt: Sequence[int], start: int, skips_special: bool = True
    ) -> None:
        self._text = IncrementalDetokenizer(tokenizer, (), prompt, skips_special)
        self._token_bytes, self._length = token_bytes, start

    def of(self, ids: Sequence[int]) -> list[int]:
        offsets = []
        for id_ in ids:
            new_text, data = self._text.add(id_), self._token_bytes(id_)
            own_text = _token_text(data)
            if b"\x80" <= data[:1] < b"\xc0":  # a UTF-8 continuation byte, of an earlier token's character
                skipped = 1
            elif new_text.endswith(own_text):  # any text before it is from earlier bytes that made no character
                skipped = len(new_text) - len(own_text)
            else:
                skipped = 0
            offsets.append(self._length + skipped)
            self._length += len(new_text)
        return offsets


def _token_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

"""Log-probabilities in the two shapes that OpenAI has for them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from graphswitch.engine.detokenizer import IncrementalDetokenizer

_LEAST = -9999.0  # JSON has no infinity

Spell = Callable[[int], bytes]
Scored = tuple[int, float | None, dict[int, float] | None]


def scored(ids: Sequence[int], own: Sequence[float | None] | None, likeliest: Sequence[Any] | None) -> list[Scored]:
    return list(zip_longest(ids, own or (), likeliest or ()))


def for_chat(tokens: Iterable[Scored], spell: Spell) -> dict[str, Any]:
    def entry(id_: int, logprob: Any) -> dict[str, Any]:
        return {"token": _name(spell(id_)), "logprob": max(logprob, _LEAST), "bytes": list(spell(id_))}

    content = (  # made as it is written
        entry(id_, own) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]} for id_, own, top in tokens
    )
    return {"content": content, "refusal": None}


class TextOffsets:
    """Where each next token begins in a text, found by making the text as the engine does."""

    def __init__(
        self, tokenizer: Any, spell: Spell, prompt: Sequence[int], start: int, skips_special: bool = True
    ) -> None:
        self._text = IncrementalDetokenizer(tokenizer, (), prompt, skips_special)
        self._spell, self._length = spell, start

    def of(self, ids: Sequence[int]) -> list[int]:
        offsets = []
        for id_ in ids:
            text, spelling = self._text.add(id_), self._spell(id_)
            own, ends_a_character = _name(spelling), b"\x80" <= spelling[:1] < b"\xc0"
            held_back = (
                len(text) - len(own) if text.endswith(own) else 0
            )  # earlier tokens' bytes that made no character
            offsets.append(self._length + (1 if ends_a_character else held_back))
            self._length += len(text)
        return offsets


def for_completion(tokens: Sequence[Scored], spell: Spell, offsets: list[int]) -> dict[str, Any]:
    """A token's own score joins the top."""
    pairs = (None if own is None else ((top or {}) | {id_: own}).items() for id_, own, top in tokens)
    return {
        "tokens": [_name(spell(id_)) for id_, _, _ in tokens],
        "token_logprobs": [None if own is None else max(own, _LEAST) for _, own, _ in tokens],
        "top_logprobs": [each and {_name(spell(id_)): max(score, _LEAST) for id_, score in each} for each in pairs],
        "text_offset": offsets,
    }


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

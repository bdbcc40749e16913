"""Log-probabilities in the two shapes that OpenAI has for them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

_LEAST = -9999.0  # JSON has no infinity

Spell = Callable[[int], bytes]
Scored = tuple[int, float | None, dict[int, float] | None]


def scored(ids: Sequence[int], own: Sequence[float | None] | None, likeliest: Sequence[Any] | None) -> list[Scored]:
    return list(zip_longest(ids, own or (), likeliest or ()))


def for_chat(tokens: Iterable[Scored], spell: Spell) -> dict[str, Any]:
    def entry(id_: int, logprob: Any) -> dict[str, Any]:
        return {"token": _name(spell(id_)), "logprob": max(logprob, _LEAST), "bytes": list(spell(id_))}

    content = [
        entry(id_, own) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]} for id_, own, top in tokens
    ]
    return {"content": content, "refusal": None}


def for_completion(tokens: Sequence[Scored], spell: Spell, offset: int) -> tuple[dict[str, Any], int]:
    """`offset` is the first token's in the text, and the next one's comes back. A token's own score joins the top."""
    offsets = []
    for id_, _, _ in tokens:
        offsets.append(offset)
        offset += sum(byte & 0xC0 != 0x80 for byte in spell(id_))  # those that begin a character
    pairs = (None if own is None else ((top or {}) | {id_: own}).items() for id_, own, top in tokens)
    return {
        "tokens": [_name(spell(id_)) for id_, _, _ in tokens],
        "token_logprobs": [None if own is None else max(own, _LEAST) for _, own, _ in tokens],
        "top_logprobs": [each and {_name(spell(id_)): max(score, _LEAST) for id_, score in each} for each in pairs],
        "text_offset": offsets,
    }, offset


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

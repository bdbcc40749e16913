"""The prompts that `graphswitch bench` times."""

import random
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from graphswitch.engine.prompts import MAX_CONTEXT_LENGTH, PrivateTokenizer

from .model import encode

_QUESTION = "\n\nExplain that at length, in your own words."
_ENDING = 24  # tokens at the end of a chat's prompt, which surely hold the question


class Prompts:
    """Each is another piece of a text, since drafts gain nothing on random tokens, and too much on a repeated prompt.

    A chat model is asked to explain its piece. Without a tokenizer, the tokens are random after all.
    """

    def __init__(self, network: Any, tokenizer: Any, text: str | None, length: int) -> None:
        self.length, self._tokenizer, self._vocab = length, tokenizer, len(network.get_input_embeddings().weight)
        self._text = text if text is not None else "\n".join(import_module("pydoc_data.topics").topics.values())
        self._encoder = PrivateTokenizer(tokenizer)
        self._drawn: dict[int, list[int]] = {}
        if tokenizer is not None and len(self._ids_of(self._text)) < length:
            raise ValueError(f"the text has under {length:,} tokens; lower --input-len, or give a longer --text")

    def batch(self, number: int, rows: int) -> Tensor:
        """The same for every case."""
        return torch.tensor([self._prompt(number * rows + row) for row in range(rows)])

    def _prompt(self, number: int) -> list[int]:
        if number not in self._drawn:
            self._drawn[number] = self._draw(random.Random(str(number)))
        return self._drawn[number]

    def _draw(self, chance: random.Random) -> list[int]:
        if self._tokenizer is None:
            return chance.choices(range(self._vocab), k=self.length)
        start = chance.randrange(len(self._text))
        ids = self._ids_of(" ".join((self._text[start:] + self._text[:start]).split()))
        if len(ids) < self.length:
            ids = self._ids_of(self._text)
        if self.length < 3 * _ENDING or getattr(self._tokenizer, "chat_template", None) is None:
            return ids[: self.length]
        asked, _ = encode(self._encoder, self._tokenizer.decode(ids[: self.length]) + _QUESTION, MAX_CONTEXT_LENGTH)
        return asked[: self.length - _ENDING] + asked[-_ENDING:]

    def _ids_of(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text[: 16 * self.length], add_special_tokens=False, verbose=False)
        return ids

"""An embedding model. sentence-transformers knows its pooling, and its layers run on our ops."""

import os
import threading
from base64 import b64encode
from typing import Any

import torch

from graphswitch.checkpoints.files import optional_file
from graphswitch.checkpoints.loading import base_of, chosen_device, chosen_dtype, gguf_file, loading
from graphswitch.switch import scopes

from .bodies import MOST_INPUTS, EmbeddingBody, each_of
from .errors import ApiError

_MOST_CHARACTERS = 100  # for each token that it takes; longer text is refused without being tokenised


def is_embedding_model(name: str | os.PathLike[str]) -> bool:
    with loading(base := base_of(name)[0]):
        if gguf_file(base) is not None:
            return False
        return optional_file(base, "modules.json") is not None


class Embedder:
    """Each input runs alone, so that its vector does not depend on the others."""

    def __init__(self, name: str, mode: str, device: str | None, dtype: str | None, quantize: str | None) -> None:
        from sentence_transformers import SentenceTransformer

        with loading(name):
            self._model = SentenceTransformer(name, device=chosen_device(device), trust_remote_code=False).eval()
        self._model.to(chosen_dtype(dtype))
        self._mode, self._quantize, self._lock = mode, quantize, threading.Lock()

    def answer(self, body: EmbeddingBody) -> dict[str, Any]:
        with self._lock:
            rows = [self._features(index, each) for index, each in enumerate(each_of("input", body.input, MOST_INPUTS))]
            with scopes.mode(self._mode, quantize=self._quantize), torch.no_grad():
                vectors = [self._model(row)["sentence_embedding"][0].float().cpu().numpy() for row in rows]
        is_packed, tokens = body.encoding_format == "base64", sum(row["input_ids"].numel() for row in rows)
        written = (b64encode(each.astype("<f4").tobytes()).decode() if is_packed else each.tolist() for each in vectors)
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
        return {
            "object": "list",
            "data": data,
            "model": body.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _features(self, index: int, given: str | list[int]) -> dict[str, Any]:
        """Text that is too long is refused, where the library would cut it."""
        most, tokenizer = self._model.max_seq_length, self._model.tokenizer
        is_tokenised = isinstance(given, str) and 0 < len(given) <= _MOST_CHARACTERS * most
        ids: Any = tokenizer(given, verbose=False)["input_ids"] if is_tokenised else given
        if not 0 < len(ids) <= most:
            raise ApiError(400, f"input[{index}] must have from 1 to {most:,} tokens", "input")
        if not 0 <= min(ids) <= max(ids) < len(tokenizer):
            raise ApiError(400, f"input[{index}] has a token id outside 0 to {len(tokenizer) - 1:,}", "input")
        row = torch.tensor([ids], device=self._model.device)
        return {"input_ids": row, "attention_mask": torch.ones_like(row)}

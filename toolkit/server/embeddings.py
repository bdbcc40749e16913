"""An embedding model. sentence-transformers' own `encode` makes each vector, and its layers run on our ops."""

import asyncio
import os
import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar
from unittest.mock import patch

from pydantic_core import to_json
from transformers import PreTrainedModel

from graphswitch.checkpoints.completeness import check_keys
from graphswitch.checkpoints.identity import refusing_changes
from graphswitch.checkpoints.loading import (
    base_of,
    chosen_device,
    chosen_dtype,
    copied_out_of_files,
    gguf_file,
    loading,
    without_load_report,
)
from graphswitch.checkpoints.tasks import sentence_task
from graphswitch.engine.prompts import check_text
from graphswitch.switch import scopes

from .bodies import EmbeddingBody, each_of
from .errors import ApiError
from .limits import MAX_INPUTS

T = TypeVar("T")
_MAX_TOKENS = 2**17  # for a model that has no limit of its own
_LAYER_WEIGHT = re.compile(r"(layers?|block|h)\.\d+\..*(weight|scale)$")


def is_embedding_model(name: str | os.PathLike[str]) -> bool:
    """Raises ValueError for a model in sentence-transformers' format that is for something else."""
    base = base_of(name)[0]
    with loading(name):
        task = None if gguf_file(base) is not None else sentence_task(name) or sentence_task(base)
    if task not in (None, "embeddings"):
        raise ValueError(f"{name} gives neither text nor embeddings: it is made for {task}")
    return task is not None


class Embedder:
    """Each input runs alone, so its vector does not depend on the others, and requests take turns input by input."""

    def __init__(self, name: str, mode: str, device: str | None, dtype: str | None, quantize: str | None) -> None:
        with refusing_changes(name), loading(name), without_load_report():
            model = _load_checked(name, chosen_device(device))
            self._model = copied_out_of_files(model.eval().to(chosen_dtype(dtype)))
        self._max_tokens = min(model.max_seq_length or _MAX_TOKENS, _MAX_TOKENS)
        self._mode, self._quantize, self._lock = mode, quantize, asyncio.Lock()

    async def answer(self, body: EmbeddingBody, check_connected: Callable[[], Awaitable[None]]) -> tuple[bytes, int]:
        """The JSON, and the number of tokens. All inputs are checked before any runs."""

        async def in_turn(work: Callable[..., T], *args: Any) -> T:
            async with self._lock:
                await check_connected()
                return await asyncio.to_thread(work, *args)

        inputs = enumerate(each_of("input", body.input, MAX_INPUTS))
        checked = [await in_turn(self._checked, f"input[{index}]", given) for index, given in inputs]
        vectors = [await in_turn(self._encode, text) for text, _ in checked]
        tokens = sum(count for _, count in checked)
        return await asyncio.to_thread(_as_json, body, vectors, tokens), tokens

    def _encode(self, text: str) -> Any:
        with scopes.mode(self._mode, quantize=self._quantize):
            return self._model.encode(text, show_progress_bar=False, convert_to_tensor=True).float().cpu().numpy()

    def _checked(self, name: str, given: str | list[int]) -> tuple[str, int]:
        """An input's text and number of tokens. Text that is too long is refused, where the library would cut it."""
        wrong_length = ApiError(400, f"{name} must have from 1 to {self._max_tokens:,} tokens", "input")
        if not given or (isinstance(given, list) and len(given) > self._max_tokens):
            raise wrong_length
        text = given if isinstance(given, str) else self._text_of(name, given)
        try:
            check_text(text, self._max_tokens + 1, lambda piece: len(self._ids_of(piece, None)))
        except ValueError:
            raise wrong_length from None
        tokens = len(self._ids_of(text, self._model.prompts.get(self._model.default_prompt_name)))
        if tokens > self._max_tokens:
            raise wrong_length
        return text, tokens

    def _ids_of(self, text: str, prompt: str | None) -> list[int]:
        uncut = {"text": {"truncation": False, "verbose": False}}
        inputs = self._model.preprocess([text], prompt=prompt, processing_kwargs=uncut)
        ids: list[int] = inputs["input_ids"].flatten().tolist()
        return ids

    @cached_property
    def _vocabulary_size(self) -> int:
        return len(self._model.tokenizer.get_vocab())

    def _text_of(self, name: str, ids: list[int]) -> str:
        """Ids may be another tokenizer's, so they are accepted only with the special tokens that this one adds."""
        if min(ids) >= 0 and max(ids) < self._vocabulary_size:
            text: str = self._model.tokenizer.decode(ids, skip_special_tokens=True)
            if self._ids_of("", None) and self._ids_of(text, None) == ids:
                return text
        raise ApiError(
            400,
            f"{name} has token ids that this model's tokenizer did not make; send text "
            "(in LangChain, set check_embedding_ctx_length=False)",
            "input",
        )


def _load_checked(name: str, device: str) -> Any:
    from sentence_transformers import SentenceTransformer

    _, has_adapter = base_of(name)
    if has_adapter:  # transformers then does not report the base model's keys
        return SentenceTransformer(name, device=device, trust_remote_code=False)
    with _collecting_loading_info() as loading_info:
        model = SentenceTransformer(name, device=device, trust_remote_code=False)
    if model.transformers_model in loading_info:
        _check_whole(loading_info[model.transformers_model])
    return model


@contextmanager
def _collecting_loading_info() -> Iterator[dict[Any, dict[str, Any]]]:
    """For each model that transformers loads in the block, what `output_loading_info=True` gives.

    sentence-transformers cannot pass that argument on, since it changes what `from_pretrained` returns.
    """
    by_model: dict[Any, dict[str, Any]] = {}
    stock = vars(PreTrainedModel)["from_pretrained"]

    def from_pretrained(model_class: Any, /, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, loading_info = stock.__func__(model_class, *args, output_loading_info=True, **kwargs)
        by_model[model] = loading_info
        return (model, loading_info) if output_loading_info else model

    with patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield by_model


def _check_whole(loading_info: dict[str, Any]) -> None:
    """transformers gives a missing weight random values. A pooler, a decoder or another task's head is never used."""
    missing = [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]
    unused = [key for key in loading_info["unexpected_keys"] if _LAYER_WEIGHT.search(key) and "decoder." not in key]
    check_keys(missing, unused)


def _as_json(body: EmbeddingBody, vectors: list[Any], tokens: int) -> bytes:
    def written(vector: Any) -> Any:
        if body.encoding_format == "base64":
            return b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    data = ({"object": "embedding", "index": index, "embedding": written(each)} for index, each in enumerate(vectors))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return to_json({"object": "list", "data": data, "model": body.model, "usage": usage})

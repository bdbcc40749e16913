"""An embedding model and a reranker. sentence-transformers makes each result, and the layers run on our ops."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from graphswitch.engine.prompts import check_text, max_characters
from graphswitch.server.errors import ApiError
from graphswitch.switch import scopes

from .batching import Batcher
from .loading import load_encoder

_MAX_TOKENS = 2**17  # for a model that has no limit of its own
_CHECKED_TOGETHER, _CHECKED_CHARACTERS = 64, 2**15  # inputs that are tokenised between two batches
_UNCUT = {"text": {"truncation": False, "verbose": False}}
_ADVICE = 'to cut it, send "truncate": true, or start the server with --truncate'


class EncoderOptions(NamedTuple):
    """`truncates` holds for a request that does not say."""

    mode: str
    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    truncates: bool = False


class _Encoder(ABC):
    """Clients share batches only on the built-in encoder, where a result does not depend on the rest of its batch."""

    _class_name: ClassVar[str]
    _field: ClassVar[str]  # of the request, that has the inputs
    _sample: ClassVar[Any]

    def __init__(self, name: str, options: EncoderOptions) -> None:
        self._model, self._options = load_encoder(self._class_name, name, options.device, options.dtype), options
        self.max_tokens = int(min(self._model.max_seq_length or _MAX_TOKENS, _MAX_TOKENS))
        self._batcher = Batcher(self._run)
        self._scope = ExitStack()  # of the model's thread, for as long as that lives
        try:
            self._sample_result, self._batcher.shares = self._batcher.thread.submit(self._start).result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Wait for the batch that is running."""
        self._batcher.thread.submit(self._scope.close)
        self._batcher.thread.shutdown()

    async def tokenize(self, text: str) -> list[int]:
        [ids] = await self._batcher.between_batches(self._ids_of, [text])
        return ids

    @abstractmethod
    def _compute(self, inputs: list[Any]) -> Any:
        """A tensor with a row for each."""

    @abstractmethod
    def _prepared(self, name: str, given: Any, truncates: bool) -> Any:
        """The input as the model takes it, and short enough to be tokenised."""

    async def _results(self, inputs: Sequence[Any], truncate: bool | None) -> tuple[list[Any], int]:
        """With the number of tokens. All inputs are checked before any runs."""
        truncates = self._options.truncates if truncate is None else truncate
        checked: list[tuple[Any, int]] = []
        while len(checked) < len(inputs):
            checked += await self._batcher.between_batches(self._checked, inputs, len(checked), truncates)
        results = await self._batcher.run(checked)
        if not np.isfinite(results).all():
            raise ApiError(500, "the model's result is not finite; serve it in another dtype")
        return results, sum(tokens for _, tokens in checked)

    def _run(self, inputs: list[Any]) -> Any:
        return self._compute(inputs).float().cpu().numpy()

    def _start(self) -> tuple[Any, bool]:
        """Returns one result, and whether the built-in encoder made it."""
        scope = self._scope.enter_context(scopes.mode(self._options.mode, quantize=self._options.quantize))
        [result] = self._run([self._sample])
        return result, set(scope.report.ways) == {"encoder"}

    def _checked(self, inputs: Sequence[Any], first: int, truncates: bool) -> list[tuple[Any, int]]:
        """A few inputs from the `first` on, each with its number of tokens."""
        prepared, characters = [], 0
        for index in range(first, min(first + _CHECKED_TOGETHER, len(inputs))):
            prepared.append(self._prepared(f"{self._field}[{index}]", inputs[index], truncates))
            characters += len(str(prepared[-1]))
            if characters > _CHECKED_CHARACTERS:
                break
        counts = list(map(len, self._ids_of(prepared, self._model.prompts.get(self._model.default_prompt_name))))
        for index, count in enumerate(counts, first):
            if count > self.max_tokens and not truncates:
                raise self._too_long(f"{self._field}[{index}]")
        return [(each, min(count, self.max_tokens)) for each, count in zip(prepared, counts, strict=True)]

    def _bounded(self, name: str, text: str, truncates: bool) -> str:
        if truncates:
            limit, side = max_characters(self.max_tokens), getattr(self._model.tokenizer, "truncation_side", "right")
            return text[-limit:] if side == "left" else text[:limit]
        try:
            check_text(text, self.max_tokens + 1, lambda piece: len(self._ids_of([piece])[0]))
        except ValueError:
            raise self._too_long(name) from None
        return text

    def _too_long(self, name: str) -> ApiError:
        problem = f"{name} must have from 1 to {self.max_tokens:,} tokens; {_ADVICE}"
        return ApiError(400, problem, self._field, "context_length_exceeded")

    def _ids_of(self, inputs: list[Any], prompt: str | None = None) -> list[list[int]]:
        """A static embedding has its inputs end to end, and any other model has them padded."""
        features = self._model.preprocess(inputs, prompt=prompt, processing_kwargs=_UNCUT)
        ids = features["input_ids"].numpy()
        if "offsets" in features:
            return [row.tolist() for row in np.split(ids, features["offsets"][1:].numpy())]
        return [row[mask].tolist() for row, mask in zip(ids, features["attention_mask"].bool().numpy(), strict=True)]


class Embedder(_Encoder):
    _class_name, _field, _sample = "SentenceTransformer", "input", "a"

    async def embed(
        self, inputs: Sequence[str | list[int]], dimensions: int | None, truncate: bool | None
    ) -> tuple[list[Any], int]:
        """The vectors, and the number of tokens. A vector that had length 1 has that again once it is shortened."""
        if dimensions is not None and dimensions > self._dimensions:
            raise ApiError(400, f"dimensions must be from 1 to {self._dimensions:,} for this model", "dimensions")
        vectors, tokens = await self._results(inputs, truncate)
        if dimensions in (None, self._dimensions):
            return vectors, tokens
        shortened = np.stack(vectors)[:, :dimensions]
        if type(self._model[-1]).__name__ == "Normalize":
            shortened /= np.linalg.norm(shortened, axis=1, keepdims=True).clip(min=1e-12)
        return list(shortened), tokens

    @property
    def _dimensions(self) -> int:
        return len(self._sample_result)

    def _compute(self, inputs: list[Any]) -> Any:
        return self._model.encode(inputs, show_progress_bar=False, convert_to_tensor=True)

    def _prepared(self, name: str, given: str | list[int], truncates: bool) -> str:
        if not given:
            raise ApiError(400, f"{name} is empty", "input")
        if isinstance(given, str):
            return self._bounded(name, given, truncates)
        if len(given) > (max_characters(self.max_tokens) if truncates else self.max_tokens):
            raise self._too_long(name)
        return self._text_of(name, given)

    @cached_property
    def _vocabulary_size(self) -> int:
        return len(self._model.tokenizer.get_vocab())

    def _text_of(self, name: str, ids: list[int]) -> str:
        """Ids may be another tokenizer's, so they are accepted only with the special tokens that this one adds."""
        if min(ids) >= 0 and max(ids) < self._vocabulary_size:
            text: str = self._model.tokenizer.decode(ids, skip_special_tokens=True)
            added, again = self._ids_of(["", text])
            if added and again == ids:
                return text
        raise ApiError(
            400,
            f"{name} has token ids that this model's tokenizer did not make; send text "
            "(in LangChain, set check_embedding_ctx_length=False)",
            "input",
        )


class Reranker(_Encoder):
    _class_name, _field, _sample = "CrossEncoder", "documents", ("a", "b")

    def __init__(self, name: str, options: EncoderOptions) -> None:
        super().__init__(name, options)
        if self._sample_result.size != 1:
            self.close()
            raise ValueError(f"{name} gives {self._sample_result.size} scores for a pair, and a reranker gives one")

    async def score(self, query: str, documents: Sequence[str], truncate: bool | None) -> tuple[list[float], int]:
        """With the number of tokens."""
        scores, tokens = await self._results([(query, document) for document in documents], truncate)
        return list(map(float, scores)), tokens

    def _compute(self, inputs: list[Any]) -> Any:
        return self._model.predict(inputs, show_progress_bar=False, convert_to_tensor=True)

    def _prepared(self, name: str, given: tuple[str, str], truncates: bool) -> tuple[str, str]:
        query, document = given
        return self._bounded("query", query, truncates), self._bounded(name, document, truncates)

"""The models and the tokenizer behind an engine."""

import os
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from graphswitch.models import read_model
from graphswitch.models.decoder import Decoder
from graphswitch.models.reading import Unsupported

from .dispatcher import Reading
from .loading import chosen_device, chosen_dtype, load_model, load_tokenizer

_NO_CONTEXT = 2**24


class Served:
    """A loaded model stays its owner's, who may change it between requests. One loaded by name is ours."""

    def __init__(
        self, model: Any, tokenizer: Any, speculate: Any, device: str | torch.device | None, dtype: Any
    ) -> None:
        self.is_borrowed = not isinstance(model, str | os.PathLike)
        if self.is_borrowed and not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be a loaded model, a Hugging Face name or a folder, not {type(model).__name__}"
            )
        if self.is_borrowed and (device is not None or dtype is not None):
            raise ValueError("device and dtype are for a model given by name; convert a loaded one with model.to(...)")
        if not (speculate is None or isinstance(speculate, str | os.PathLike | nn.Module)):
            raise TypeError(f"speculate must be 'ngram', a loaded model or a model's name, not {speculate!r}")
        if not self.is_borrowed:
            device, name = chosen_device(device), model
            model = load_model(name, chosen_dtype(dtype)).to(device)
            tokenizer = load_tokenizer(name) if tokenizer is None else tokenizer
        elif tokenizer is None and (origin := vars(model).get("name_or_path")):
            with suppress(ValueError):
                tokenizer = load_tokenizer(origin)
        self.model, self.tokenizer = model, _checked(tokenizer)
        self.drafter: Any = None if speculate == "ngram" else speculate
        if isinstance(self.drafter, str | os.PathLike):
            self.drafter = self._load_drafter(self.drafter, _read(model, "model"))
        self._kept: Reading | None = None
        self.read()

    @property
    def context(self) -> int:
        return getattr(self.model.config, "max_position_embeddings", None) or _NO_CONTEXT

    @property
    def end_ids(self) -> tuple[int, ...]:
        ids = self.model.generation_config.eos_token_id
        return () if ids is None else tuple(torch.as_tensor(ids).flatten().tolist())

    def read(self) -> Reading:
        if self._kept is not None:
            return self._kept
        drafter = None if self.drafter is None else _read(self.drafter, "draft model")
        reading = Reading(_read(self.model, "model"), drafter)
        if reading.drafter is not None and reading.drafter.embedding.device != reading.decoder.embedding.device:
            raise ValueError(f"the draft model must be on the model's device, {reading.decoder.embedding.device}")
        self._kept = None if self.is_borrowed or self.drafter is not None else reading
        return reading

    def _load_drafter(self, name: str | os.PathLike[str], target: Decoder) -> Any:
        drafter = load_model(name, target.embedding.dtype).to(target.embedding.device)
        own = None if self.tokenizer is None else load_tokenizer(name)
        if own is not None:
            ours = self.tokenizer.get_vocab()
            if sum(ours.get(token) == id_ for token, id_ in own.get_vocab().items()) < 0.9 * len(own):
                raise ValueError(f"the draft model {str(name)!r} has another vocabulary; use one of the model's family")
        return drafter


def _read(model: nn.Module, role: str) -> Decoder:
    try:
        return read_model(model)
    except Unsupported as unsupported:
        raise ValueError(f"the engine cannot run this {role}: {unsupported}") from None


def _checked(tokenizer: Any) -> Any:
    tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer
    if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer backed by `tokenizers`, not {type(tokenizer).__name__}"
        )
    return tokenizer

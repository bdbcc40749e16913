"""The models and the tokenizer behind an engine."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from graphswitch.models.foreign import FOREIGN, ForeignModel, read_foreign
from graphswitch.models.parts import Decoder
from graphswitch.models.quantising import quantised
from graphswitch.models.reading import Unsupported
from graphswitch.models.registry import DESCRIPTIONS, read_model
from graphswitch.ops import Quantised

from .dispatcher import Reading
from .loading import chosen_device, chosen_dtype, load_model, load_tokenizer, read_config

_Name = str | os.PathLike  # type: ignore[type-arg]


class Served:
    """A loaded model stays its owner's, who may change it between requests. One loaded by name is ours."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        speculate: Any,
        device: str | torch.device | None,
        dtype: Any,
        quantize: str | None,
    ) -> None:
        self.is_borrowed = not isinstance(model, _Name)
        if not isinstance(model, _Name | nn.Module | ForeignModel):
            raise TypeError(
                f"model must be a loaded model, a Hugging Face name or a folder, not {type(model).__name__}"
            )
        if self.is_borrowed and (device is not None or dtype is not None):
            raise ValueError("device and dtype are for a model given by name; convert a loaded one with model.to(...)")
        if not isinstance(speculate, _Name | nn.Module | None):
            raise TypeError(f"speculate must be 'ngram', a loaded model or a model's name, not {speculate!r}")
        model = _unwrapped(model)
        self.model: Any = model if self.is_borrowed else _load(model, chosen_device(device), chosen_dtype(dtype))
        origin: Any = vars(model).get("name_or_path") if self.is_borrowed else model
        if tokenizer is None and origin:
            with suppress(ValueError):  # ids need none, and one that needs the checkpoint's code must be passed in
                tokenizer = load_tokenizer(origin)
        self.tokenizer = _checked(tokenizer)
        self.drafter: Any = None if speculate == "ngram" else speculate
        if isinstance(self.drafter, _Name):
            self.drafter = self._load_drafter(self.drafter, _read(self.model, "model"))
        self._kept: Reading | None = None
        self._end_ids: tuple[int, ...] | None = None
        reading = self.read()
        if quantize is not None:
            self._keep_only(Reading(*(decoder and quantised(decoder, quantize) for decoder in reading)))  # type: ignore[arg-type]

    @property
    def end_ids(self) -> tuple[int, ...]:
        if self._end_ids is not None:
            return self._end_ids
        if isinstance(self.model, ForeignModel):
            return tuple(self.model.eos_token_ids)
        ids = getattr(getattr(self.model, "generation_config", None) or self.model.config, "eos_token_id", None)
        return () if ids is None else tuple(torch.as_tensor(ids).flatten().tolist())

    def read(self) -> Reading:
        if self._kept is not None:
            return self._kept
        drafter = None if self.drafter is None else _read(self.drafter, "draft model")
        reading = Reading(_read(self.model, "model"), drafter)
        if drafter is not None and drafter.device != reading.decoder.device:
            raise ValueError(f"the draft model must be on the model's device, {reading.decoder.device}")
        self._kept = None if self.is_borrowed or self.drafter is not None else reading
        return reading

    def _keep_only(self, reading: Reading) -> None:
        """A snapshot: what is not quantised is copied too, and the models are let go."""
        if reading.decoder.foreign is not None:
            raise ValueError("quantize cannot be applied to a model in another framework")
        packed = {
            id(t)
            for w in tree_leaves(reading, lambda x: isinstance(x, Quantised))
            if isinstance(w, Quantised)
            for t in w[:2]
        }
        with torch.inference_mode(False):
            self._kept = tree_map_only(Tensor, lambda t: t if id(t) in packed else t.detach().clone(), reading)
        self._end_ids, self.model, self.drafter, self.is_borrowed = self.end_ids, None, None, False

    def _load_drafter(self, name: Any, target: Decoder) -> Any:
        drafter = load_model(name, target.dtype).to(target.device)
        own = None if self.tokenizer is None else load_tokenizer(name)
        if own is not None:
            ours = self.tokenizer.get_vocab()
            if sum(ours.get(token) == id_ for token, id_ in own.get_vocab().items()) < 0.9 * len(own):
                raise ValueError(f"the draft model {str(name)!r} has another vocabulary; use one of the model's family")
        return drafter


def _unwrapped(model: Any) -> Any:
    """PEFT puts LoRA into the model's own layers. Its other methods live in the wrapper, which is then refused."""
    is_peft = type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model")
    return model.get_base_model() if is_peft and not model.active_peft_config.is_prompt_learning else model


def _load(name: Any, device: str, dtype: torch.dtype | None) -> Any:
    """By the config's `architectures`. One registered from another framework comes first."""
    config = read_config(name)
    named = config.get("architectures") or []
    if Path(name).is_dir() and (foreign := next((FOREIGN[each] for each in named if each in FOREIGN), None)):
        return foreign.load(Path(name), config)
    if named and not any(each in DESCRIPTIONS for each in named):
        known = ", ".join(DESCRIPTIONS | FOREIGN)
        raise ValueError(f"{' and '.join(map(str, named))} is not a supported architecture; those are {known}")
    return load_model(name, dtype).to(device)


def _read(model: Any, role: str) -> Decoder:
    try:
        return read_foreign(model) if isinstance(model, ForeignModel) else read_model(model)
    except Unsupported as unsupported:
        raise ValueError(f"the engine cannot run this {role}: {unsupported}") from None


def _checked(tokenizer: Any) -> Any:
    tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, _Name) else tokenizer
    if tokenizer is not None and not (callable(tokenizer) and hasattr(tokenizer, "chat_template")):
        raise TypeError(f"tokenizer must be one of transformers', or its name, not {type(tokenizer).__name__}")
    return tokenizer

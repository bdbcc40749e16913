"""The models and the tokenizer behind an engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from graphswitch.models.foreign import FOREIGN, ForeignModel, read_foreign
from graphswitch.models.parts import Decoder
from graphswitch.models.quantising import quantised, with_cache
from graphswitch.models.reading import Unsupported
from graphswitch.models.registry import DESCRIPTIONS, read_model
from graphswitch.models.sharding import Place
from graphswitch.ops import Quantised
from graphswitch.ops.scope import Quantisation

from .dispatcher import Reading
from .loading import chosen_device, chosen_dtype, load_model, load_tokenizer, read_config
from .share import load_share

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
        quantisation: Quantisation,
        place: Place | None = None,
    ) -> None:
        self.is_borrowed = not isinstance(model, _Name)
        if not isinstance(model, _Name | nn.Module | ForeignModel):
            raise TypeError(
                f"model must be a loaded model, a Hugging Face name or a folder, not {type(model).__name__}"
            )
        if place is not None and (self.is_borrowed or isinstance(speculate, nn.Module)):
            raise ValueError("with tensor_parallel, each rank loads for itself; give models by name or folder")
        if self.is_borrowed and (device is not None or dtype is not None):
            raise ValueError("device and dtype are for a model given by name; convert a loaded one with model.to(...)")
        if not isinstance(speculate, _Name | nn.Module | None):
            raise TypeError(f"speculate must be 'ngram', a loaded model or a model's name, not {speculate!r}")
        model = _unwrapped(model)
        self.model: Any = model
        self._decoder: Decoder | None = None  # these two are kept for a model that is ours
        self._draft_decoder: Decoder | None = None
        if not self.is_borrowed:
            self.model, self._decoder = _load(model, chosen_device(device), chosen_dtype(dtype), place)
        origin: Any = vars(model).get("name_or_path") if self.is_borrowed else model
        if tokenizer is None and origin:
            with suppress(ValueError):  # ids need none, and one that needs the checkpoint's code must be passed in
                tokenizer = load_tokenizer(origin)
        self.tokenizer = _checked(tokenizer)
        self.drafter: Any = None if speculate == "ngram" else speculate
        self._end_ids: tuple[int, ...] | None = None
        target = self._decoder or _read(self.model, "model")
        if isinstance(self.drafter, _Name):
            self._draft_decoder = _read(self._load_drafter(self.drafter, target), "draft model")
        self._cache_kind = quantisation.cache
        reading = self._with_drafter(target)
        if (kind := quantisation.weights) is not None:
            self._keep_only(Reading(*(decoder and quantised(decoder, kind) for decoder in reading)))  # type: ignore[arg-type]

    @property
    def end_ids(self) -> tuple[int, ...]:
        if self._end_ids is not None:
            return self._end_ids
        if isinstance(self.model, ForeignModel):
            return tuple(self.model.eos_token_ids)
        ids = getattr(getattr(self.model, "generation_config", None) or self.model.config, "eos_token_id", None)
        return () if ids is None else tuple(torch.as_tensor(ids).flatten().tolist())

    def read(self) -> Reading:
        return self._with_drafter(self._decoder or _read(self.model, "model"))

    def _with_drafter(self, target: Decoder) -> Reading:
        drafter = self._draft_decoder or (None if self.drafter is None else _read(self.drafter, "draft model"))
        if drafter is not None and drafter.device != target.device:
            raise ValueError(f"the draft model must be on the model's device, {target.device}")
        with _refusing("model"):
            return Reading(with_cache(target, self._cache_kind), drafter)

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
            kept = tree_map_only(Tensor, lambda t: t if id(t) in packed else t.detach().clone(), reading)
        self._decoder, self._draft_decoder = kept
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


def _load(name: Any, device: str, dtype: torch.dtype | None, place: Place | None) -> tuple[Any, Decoder]:
    """By the config's `architectures`. One registered from another framework comes first."""
    config = read_config(name)
    named = config.get("architectures") or []
    is_split = place is not None and place.ranks > 1
    if Path(name).is_dir() and (foreign := next((FOREIGN[each] for each in named if each in FOREIGN), None)):
        if is_split:
            raise ValueError("a model in another framework cannot be split; use tensor_parallel=1")
        model = foreign.load(Path(name), config)
        return model, _read(model, "model")
    if named and not any(each in DESCRIPTIONS for each in named):
        known = ", ".join(DESCRIPTIONS | FOREIGN)
        raise ValueError(f"{' and '.join(map(str, named))} is not a supported architecture; those are {known}")
    if place is not None and is_split:
        with _refusing("model"):
            return load_share(name, place, device, dtype)
    model = load_model(name, dtype).to(device)
    return model, _read(model, "model")


def _read(model: Any, role: str) -> Decoder:
    with _refusing(role):
        return read_foreign(model) if isinstance(model, ForeignModel) else read_model(model)


@contextmanager
def _refusing(role: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as unsupported:
        raise ValueError(f"the engine cannot run this {role}: {unsupported}") from None


def _checked(tokenizer: Any) -> Any:
    tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, _Name) else tokenizer
    if tokenizer is not None and not (callable(tokenizer) and hasattr(tokenizer, "chat_template")):
        raise TypeError(f"tokenizer must be one of transformers', or its name, not {type(tokenizer).__name__}")
    return tokenizer

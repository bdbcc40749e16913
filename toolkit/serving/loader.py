"""The models and the tokenizer behind an engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from graphswitch.checkpoints.loading import (
    chosen_device,
    chosen_dtype,
    gguf_file,
    load_model,
    load_tokenizer,
    loading,
    method_of,
    read_config,
)
from graphswitch.checkpoints.shard import is_read_by_us, load_shard
from graphswitch.frontend.client import Models
from graphswitch.frontend.grammars import Grammars
from graphswitch.frontend.prompts import PrivateTokenizer
from graphswitch.graphs.identity import placement
from graphswitch.models import internals
from graphswitch.models.foreign import FOREIGN, ForeignModel, read_foreign
from graphswitch.models.loaded import LoadedModel, load
from graphswitch.models.multimodal import Multimodal
from graphswitch.models.parts import Decoder, Mxfp4
from graphswitch.models.quantising import quantised, rounding_of, with_cache
from graphswitch.models.reading import Unsupported
from graphswitch.models.registry import DESCRIPTIONS, read_model
from graphswitch.models.sharding import Place
from graphswitch.models.snapshot import Snapshot
from graphswitch.ops import Packed, Quantised
from graphswitch.ops.scope import Quantisation
from graphswitch.swapped.engine_model import OwnCode, read_own_code

from .processed import towers_of

_Name = str | os.PathLike  # type: ignore[type-arg]


class ModelLoader:
    """Gives an engine its models, for each request.

    A model that came as an object is *borrowed*: its owner may change it between requests, so it is read again each
    time. One that is loaded by name is ours, and is read once.
    """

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
        self._quantisation = Quantisation(cache=quantisation.cache)
        self._target: LoadedModel | None = None  # these two are kept for a model that is ours
        self._drafter: LoadedModel | None = None
        self._own_code: tuple[Snapshot, LoadedModel] | None = None  # of a borrowed model with no description
        self._rounding = rounding_of(quantisation.weights)
        self._towers: Any = None  # of a model that has been let go
        if not self.is_borrowed:
            self.model, decoder = _load(model, chosen_device(device), chosen_dtype(dtype), place)
            self._target = self._own(decoder)
        elif isinstance(model, ForeignModel):
            self._target = self._own(_read(model, "model"))
        origin: Any = vars(model).get("name_or_path") if self.is_borrowed else model
        path = None if self.is_borrowed else gguf_file(model)
        if tokenizer is None and origin:
            # Prompts of ids need no tokenizer, so one that cannot be loaded is an error only in a GGUF file.
            with suppress(ValueError) if path is None else nullcontext():
                tokenizer = load_tokenizer(origin)
        self._processor = tokenizer if hasattr(tokenizer, "image_processor") else None
        self._origin, self.tokenizer = origin, _checked(getattr(self._processor, "tokenizer", tokenizer))
        self.grammars, self.config = Grammars(self.tokenizer), getattr(self.model, "config", None)
        self.encoder = PrivateTokenizer(self.tokenizer)
        self.drafter: Any = None if speculate == "ngram" else speculate
        self._end_ids: tuple[int, ...] | None = None
        if path is not None:
            from graphswitch.checkpoints.gguf.tokenizer import end_ids_of

            self._end_ids = tuple(end_ids_of(path, self.tokenizer))
        if isinstance(self.drafter, _Name):
            self._drafter = LoadedModel(self._load_drafter(self.drafter, self._read_target().decoder))
        if quantisation.weights is not None and _own_code_of(self._read_target()) is None:
            with _refusing("model"):
                self._keep_only([each and quantised(each.decoder, quantisation.weights) for each in self.read()])

    @property
    def end_ids(self) -> tuple[int, ...]:
        if self._end_ids is not None:
            return self._end_ids
        if isinstance(self.model, ForeignModel):
            return tuple(self.model.eos_token_ids)
        ids = getattr(getattr(self.model, "generation_config", None) or self.model.config, "eos_token_id", None)
        return () if ids is None else tuple(torch.as_tensor(ids).flatten().tolist())

    @property
    def processor(self) -> Any:
        """transformers' processor, which turns images into the model's inputs."""
        if self._processor is None:
            if self.towers is None or not self._origin:
                raise ValueError(
                    "this model takes no images, or has no processor; give the engine one as its tokenizer"
                )
            with loading(self._origin):
                self._processor = transformers.AutoProcessor.from_pretrained(self._origin, trust_remote_code=False)
        return self._processor

    @property
    def towers(self) -> Any:
        return self._towers if self.model is None else towers_of(self.model)

    def read(self) -> Models:
        target, drafter = self._read_target(), self._drafter
        if drafter is None and self.drafter is not None:
            with _refusing("draft model"):
                drafter = load(self.drafter, watch=True)
        if drafter is not None and drafter.decoder.device != target.decoder.device:
            raise ValueError(f"the draft model must be on the model's device, {target.decoder.device}")
        return Models(target, drafter)

    def _read_target(self) -> LoadedModel:
        if self._target is not None:
            return self._target
        if self._own_code is None or not self._own_code[0].is_back(self.model):
            try:
                self._own_code = None
                return load(self.model, self._quantisation, watch=True)
            except Unsupported as unsupported:
                target = self._own(_with_own_code(self.model, unsupported, self._quantisation.cache), is_borrowed=True)
                self._own_code = Snapshot(self.model, (), False), target
        if (own := _own_code_of(self._own_code[1])) is not None:
            own.round_weights(self._rounding)
        return self._own_code[1]

    def _own(self, decoder: Decoder, is_borrowed: bool = False) -> LoadedModel:
        if isinstance(decoder.foreign, OwnCode):
            decoder.foreign.round_weights(self._rounding)
        with _refusing("model"):
            return LoadedModel(with_cache(decoder, self._quantisation.cache), is_borrowed)

    def _keep_only(self, decoders: list[Any]) -> None:
        """Keep these quantised decoders, with copies of their other tensors, and let go of the original models."""
        if decoders[0].foreign is not None:
            raise ValueError("quantize cannot be applied to a model in another framework")
        leaves = tree_leaves(decoders, lambda x: isinstance(x, Quantised | Mxfp4 | Packed))
        ours = [
            weight[2:] if isinstance(weight, Packed) else weight[:2] for weight in leaves if isinstance(weight, tuple)
        ]
        copies: dict[object, Tensor] = {placement(tensor): tensor for tensors in ours for tensor in tensors}

        def copy(tensor: Tensor) -> Tensor:  # tied weights stay one
            if (key := placement(tensor)) not in copies:
                copies[key] = tensor.detach().clone()
            return copies[key]

        with torch.inference_mode(False):
            kept = tree_map_only(Tensor, copy, decoders)
        self._target, self._drafter = (decoder and LoadedModel(decoder) for decoder in kept)
        self._towers = self.towers
        self._end_ids, self.model, self.drafter, self.is_borrowed = self.end_ids, None, None, False

    def _load_drafter(self, name: Any, target: Decoder) -> Decoder:
        if is_read_by_us(read_config(name)):
            with _refusing("draft model"):
                _, drafter = load_shard(name, None, str(target.device), target.dtype)
        else:
            drafter = _read(load_model(name, target.dtype).to(target.device), "draft model")
        own = None if self.tokenizer is None else load_tokenizer(name)
        if own is not None:
            ours = self.tokenizer.get_vocab()
            if sum(ours.get(token) == id_ for token, id_ in own.get_vocab().items()) < 0.9 * len(own):
                raise ValueError(f"the draft model {str(name)!r} has another vocabulary; use one of the model's family")
        return drafter


def way_of(model: LoadedModel, is_invariant: bool) -> tuple[str, list[str]]:
    """The way that its requests run, and why not a faster one."""
    if (own := _own_code_of(model)) is None:
        return "decoder", []
    if is_invariant:
        raise ValueError(f"invariant=True needs our decoder, and {own.reason}")
    return "swapped", [f"not on our decoder, because {own.reason}"]


def _own_code_of(model: LoadedModel) -> OwnCode | None:
    return model.decoder.foreign if isinstance(model.decoder.foreign, OwnCode) else None


def _with_own_code(model: Any, unsupported: Unsupported, quantised_cache: str | None = None) -> Decoder:
    with _refusing("model"):
        if quantised_cache is not None:
            raise Unsupported(f"quantize_cache cannot be applied off our decoder, and {unsupported}")
        return read_own_code(model, str(unsupported))


def _unwrapped(model: Any) -> Any:
    """PEFT puts LoRA into the model's own layers. Its other methods live in the wrapper, which is then refused."""
    is_peft = type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model")
    return model.get_base_model() if is_peft and not model.active_peft_config.is_prompt_learning else model


def _load(name: Any, device: str, dtype: torch.dtype | None, place: Place | None) -> tuple[Any, Decoder]:
    """The model and its decoder. An architecture that is registered from another framework beats transformers'."""
    config = read_config(name)
    named = config.get("architectures") or []
    is_split = place is not None and place.ranks > 1
    if Path(name).is_dir() and (foreign := next((FOREIGN[each] for each in named if each in FOREIGN), None)):
        if is_split:
            raise ValueError("a model in another framework cannot be split; use tensor_parallel=1")
        model = foreign.load(Path(name), config)
        return model, _read(model, "model")
    # transformers picks the class by the model's type, unless the checkpoint brings its own.
    built = None if "auto_map" in config else internals.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type"))
    if named and not any(each in DESCRIPTIONS for each in (*named, built)):
        names = " and ".join(map(str, named))
        if is_split:
            raise ValueError(f"{names} cannot be split over ranks, since it has no description")
        if "auto_map" in config and not any(hasattr(transformers, str(each)) for each in named):
            raise ValueError(
                f"{names} is not a supported architecture by name, since no checkpoint's code is run; load it"
            )
    if is_split and any(issubclass(DESCRIPTIONS.get(each, object), Multimodal) for each in named):
        raise ValueError("a multimodal model cannot be split over ranks yet; use tensor_parallel=1")
    if is_split or is_read_by_us(config):
        with _refusing("model"):
            return load_shard(name, place if is_split else None, device, dtype)
    try:
        model = load_model(name, dtype).to(device)
    except ValueError as error:
        if (method := method_of(config)) is None:
            raise
        raise ValueError(f"graphswitch has no kernels for checkpoints quantised by {method}, and {error}") from error
    try:
        return model, read_model(model)
    except Unsupported as unsupported:
        return model, _with_own_code(model, unsupported)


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

"""The models and the tokenizer behind an engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from graphswitch.checkpoints.loading import (
    chosen_device,
    chosen_dtype,
    copied_out_of_files,
    gguf_file,
    load_model,
    load_tokenizer,
    loading,
    method_of,
    read_config,
)
from graphswitch.checkpoints.shard import is_read_by_us, load_shard
from graphswitch.graphs.identity import placement
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models import internals
from graphswitch.models.architectures.multimodal import Multimodal
from graphswitch.models.foreign import FOREIGN, ForeignModel, read_foreign
from graphswitch.models.inspection.adapters import check_adapters, unwrapped
from graphswitch.models.inspection.registry import DESCRIPTIONS, read_model
from graphswitch.models.inspection.snapshot import Snapshot
from graphswitch.models.loaded import BorrowedForeign, LoadedModel, load
from graphswitch.models.parts import Decoder, Mxfp4
from graphswitch.models.quantised.quantising import quantised, rounding_of, with_cache
from graphswitch.models.sharding import Place
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Packed, Quantised
from graphswitch.ops.runtime.scope import Quantisation
from graphswitch.ops.runtime.torch_internals import tree_leaves, tree_map_only
from graphswitch.switch.swapped.engine_model import OwnCode, read_own_code

from .client import Models
from .grammars import Grammars
from .processed import towers_of
from .prompts import PrivateTokenizer

_Name = str | os.PathLike  # type: ignore[type-arg]


class NotForTheEngine(ValueError):
    """The model is sound, but only its own `generate` can run it as asked."""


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
        self._given: Any = model
        model = unwrapped(model)
        self.model: Any = model
        self._quantisation = Quantisation(cache=quantisation.cache)
        self._target: LoadedModel | None = None  # these two are kept for a model that is ours
        self._drafter: LoadedModel | None = None
        self._own_code: tuple[Snapshot, LoadedModel] | None = None  # of a borrowed model with no built-in support
        self._rounding = rounding_of(quantisation.weights)
        self._towers: Any = None  # of a model that has been let go
        if not self.is_borrowed:
            will_copy = quantisation.weights is not None
            self.model, decoder = _load(model, chosen_device(device), chosen_dtype(dtype), place, will_copy)
            self._target = self._own(decoder)
        elif isinstance(model, ForeignModel):
            with _refusing("model"):
                self._target = BorrowedForeign(model, with_cache(read_foreign(model), quantisation.cache))
        origin: Any = vars(model).get("name_or_path") if self.is_borrowed else model
        path = None if self.is_borrowed else gguf_file(model)
        if tokenizer is None and origin:
            # Prompts of ids need no tokenizer. A loaded model's folder may be gone, and a checkpoint's code is not run.
            is_optional = self.is_borrowed or "auto_map" in read_config(model)
            with suppress(ValueError) if is_optional else nullcontext():
                tokenizer = load_tokenizer(origin)
        self._processor = tokenizer if hasattr(tokenizer, "image_processor") else None
        self._origin, self.tokenizer = origin, _checked(getattr(self._processor, "tokenizer", tokenizer))
        self.grammars, self.config = Grammars(self.tokenizer), getattr(self.model, "config", None)
        self.encoder = PrivateTokenizer(self.tokenizer)
        self.drafter: Any = None if speculate == "ngram" else speculate
        self._token_ids: dict[str, tuple[int, ...]] = {}  # those that the model's generation config cannot give
        if path is not None:
            from graphswitch.checkpoints.gguf.tokenizer import end_ids_of

            self._token_ids["eos_token_id"] = tuple(end_ids_of(path, self.tokenizer))
        if isinstance(self.drafter, _Name):
            self._drafter = LoadedModel(self._load_drafter(self.drafter, self._read_target().decoder))
        if quantisation.weights is not None and _own_code_of(self._read_target()) is None:
            with _refusing("model"):
                self._keep_only([each and quantised(each.decoder, quantisation.weights) for each in self.read()])

    @property
    def end_ids(self) -> tuple[int, ...]:
        if isinstance(self.model, ForeignModel):
            return tuple(self.model.eos_token_ids)
        return self._configured_ids("eos_token_id")

    @property
    def suppressed_ids(self) -> tuple[int, ...]:
        """The tokens that the checkpoint rules out."""
        return () if isinstance(self.model, ForeignModel) else self._configured_ids("suppress_tokens")

    def _configured_ids(self, name: str) -> tuple[int, ...]:
        """A PEFT wrapper's generation config beats that of the model inside."""
        if name in self._token_ids:
            return self._token_ids[name]
        owner = self._given if self.is_borrowed else self.model
        ids = getattr(getattr(owner, "generation_config", None) or owner.config, name, None)
        return () if ids is None else tuple(torch.as_tensor(ids).flatten().tolist())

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
        check_adapters(self.model)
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

        with outside_inference_mode():
            kept = tree_map_only(Tensor, copy, decoders)
        self._target, self._drafter = (decoder and LoadedModel(decoder) for decoder in kept)
        self._towers = self.towers if self.is_borrowed or self.towers is None else copied_out_of_files(self.towers)
        self._token_ids = {"eos_token_id": self.end_ids, "suppress_tokens": self.suppressed_ids}
        self._given, self.model, self.drafter, self.is_borrowed = None, None, None, False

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
        raise ValueError(f"invariant=True needs the built-in decoder, and {own.reason}")
    return "swapped", [f"it ran its own code on graphswitch's kernels, because {own.reason}"]


def _own_code_of(model: LoadedModel) -> OwnCode | None:
    return model.decoder.foreign if isinstance(model.decoder.foreign, OwnCode) else None


def _with_own_code(model: Any, unsupported: Unsupported, quantised_cache: str | None = None) -> Decoder:
    with _refusing("model"):
        if quantised_cache is not None:
            raise Unsupported(f"quantize_cache needs the built-in decoder, and {unsupported}")
        return read_own_code(model, str(unsupported))


def _load(
    name: Any, device: str, dtype: torch.dtype | None, place: Place | None, will_copy: bool
) -> tuple[Any, Decoder]:
    """The model and its decoder. An architecture that is registered from another framework beats transformers'.

    `will_copy` says that the caller keeps only copies of a decoder's weights.
    """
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
            raise ValueError(f"{names} cannot be split over ranks, since it is not a built-in architecture")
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
        model = load_model(name, dtype, may_map=will_copy or device != "cpu").to(device)
    except ValueError as error:
        if (method := method_of(config)) is None:
            raise
        raise ValueError(f"graphswitch has no kernels for checkpoints quantised by {method}, and {error}") from error
    try:
        return model, read_model(model)
    except Unsupported as unsupported:
        return model, _with_own_code(copied_out_of_files(model), unsupported)


def _read(model: Any, role: str) -> Decoder:
    with _refusing(role):
        return read_foreign(model) if isinstance(model, ForeignModel) else read_model(model)


@contextmanager
def _refusing(role: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as unsupported:
        raise NotForTheEngine(f"the engine cannot run this {role}: {unsupported}") from None


def _checked(tokenizer: Any) -> Any:
    tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, _Name) else tokenizer
    if tokenizer is not None and not (callable(tokenizer) and hasattr(tokenizer, "chat_template")):
        raise TypeError(f"tokenizer must be one of transformers', or its name, not {type(tokenizer).__name__}")
    return tokenizer

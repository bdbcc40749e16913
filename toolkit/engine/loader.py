"""The models and the tokenizer behind an engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from graphswitch.checkpoints.adapters import adapted_linears
from graphswitch.checkpoints.chat_templates import find_chat_template, with_chat_template
from graphswitch.checkpoints.loading import (
    chosen_device,
    chosen_dtype,
    copied_out_of_files,
    gguf_file,
    load_tokenizer,
    loading,
    read_config,
)
from graphswitch.graphs.identity import placement
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.borrowing import load
from graphswitch.models.foreign import ForeignModel
from graphswitch.models.inspection.adapters import check_adapters, unwrapped
from graphswitch.models.inspection.snapshot import Snapshot
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.parts import Decoder, Linear, Mxfp4
from graphswitch.models.protocol import Model
from graphswitch.models.quantised.quantising import quantised
from graphswitch.models.sharding import Place
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Packed, Quantised
from graphswitch.ops.runtime.scope import Quantisation
from graphswitch.ops.runtime.torch_internals import tree_leaves, tree_map_only
from graphswitch.switch.swapped.engine_model import OwnCodeModel
from graphswitch.switch.ways import model_for_engine

from .adapters import Adapters, Source
from .by_name import foreign_model, open_drafter, open_model
from .client import Models
from .grammars import Grammars
from .options import is_draft_model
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
        chat_template: Any = None,
    ) -> None:
        _check_arguments(model, speculate, has_placement=device is not None or dtype is not None, place=place)
        self.is_borrowed = not isinstance(model, _Name)
        self._wrapper: Any = model  # PEFT's, or else the model itself
        self.model: Any = unwrapped(model)
        self.drafter: Any = speculate if is_draft_model(speculate) else None
        self.quantisation = quantisation
        self._target: Model | None = None  # these two are kept for a model that is ours
        self._drafter: LoadedModel | None = None
        self._own_code: tuple[Snapshot, OwnCodeModel] | None = None  # of a borrowed model that is not built in
        self._towers: Any = None  # of a model that has been let go
        self._token_ids: dict[str, tuple[int, ...]] = {}  # those that the model's generation config cannot give
        self._origin: Any = vars(self.model).get("name_or_path") if self.is_borrowed else model
        with _refusing("model"):
            if not self.is_borrowed:
                self.model, self._target = open_model(
                    model, chosen_device(device), chosen_dtype(dtype), place, quantisation
                )
            elif isinstance(model, ForeignModel):
                self._target = foreign_model(model, quantisation, is_borrowed=True)
        self.config = getattr(self.model, "config", None)
        self.adapters = Adapters(partial(_adapted_linears, self.config, place))

        if tokenizer is None and self._origin:
            tokenizer = self._own_tokenizer()
        processor = tokenizer if hasattr(tokenizer, "image_processor") else None
        tokenizer = _checked(getattr(processor, "tokenizer", tokenizer))
        self.chat_template = find_chat_template(chat_template, tokenizer)  # if it is not the model's own
        self._processor = with_chat_template(processor, self.chat_template)
        self.tokenizer = with_chat_template(tokenizer, self.chat_template)
        self.grammars, self.encoder = Grammars(self.tokenizer), PrivateTokenizer(self.tokenizer)
        if not self.is_borrowed and (path := gguf_file(model)) is not None:
            from graphswitch.checkpoints.gguf.tokenizer import token_ids_of

            self._token_ids = token_ids_of(path, self.tokenizer)

        if isinstance(self.drafter, _Name):
            spec = self._read_target().spec
            with _refusing("draft model"):
                self._drafter = open_drafter(self.drafter, spec, self.tokenizer)
        if quantisation.weights is not None:
            self._quantise(quantisation.weights)

    def _own_tokenizer(self) -> Any:
        """Prompts of ids need no tokenizer. A loaded model's folder may be gone, and a checkpoint's code is not run."""
        is_optional = self.is_borrowed or "auto_map" in read_config(self._origin)
        with suppress(ValueError) if is_optional else nullcontext():
            return load_tokenizer(self._origin)
        return None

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
        owner = self._wrapper if self.is_borrowed else self.model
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
                processor = transformers.AutoProcessor.from_pretrained(self._origin, trust_remote_code=False)
            self._processor = with_chat_template(processor, self.chat_template)
        return self._processor

    @property
    def towers(self) -> Any:
        return self._towers if self.model is None else towers_of(self.model)

    def read(self) -> Models:
        target, drafter = self._read_target(), self._drafter
        if drafter is None and self.drafter is not None:
            with _refusing("draft model"):
                drafter = load(self.drafter, watch=True)
        if drafter is not None and drafter.spec.device != target.spec.device:
            raise ValueError(f"the draft model must be on the model's device, {target.spec.device}")
        return Models(self.adapters.with_pool(target), drafter)

    def _read_target(self) -> Model:
        if self._target is not None:
            return self._target
        check_adapters(self.model)
        if self._own_code is not None:
            snapshot, own_code = self._own_code
            if snapshot.is_back(self.model):
                own_code.requantise()
                return own_code
            self._own_code = None
        on_decoder = partial(load, self.model, Quantisation(cache=self.quantisation.cache), watch=True)
        with _refusing("model"):
            target = model_for_engine(on_decoder, lambda: self.model, self.quantisation, is_borrowed=True)
        if isinstance(target, LoadedModel) and target.has_routed_adapters:
            raise ValueError("PEFT is running the model with adapter_names; wait until that call has ended")
        if isinstance(target, OwnCodeModel):
            self._own_code = Snapshot(self.model, (), counts_writes=False), target
        return target

    def _quantise(self, kind: str) -> None:
        """Keep quantised decoders and let go of the original models. A model's own code quantises as it runs."""
        target, drafter = self.read()
        if not isinstance(target, LoadedModel):
            return
        with _refusing("model"):
            decoders = [quantised(model.decoder, kind) for model in (target, drafter) if model is not None]
        self._target, *drafters = map(LoadedModel, _with_own_tensors(decoders))
        self._drafter = drafters[0] if drafters else None
        self._towers = self.towers if self.is_borrowed or self.towers is None else copied_out_of_files(self.towers)
        self._token_ids = {"eos_token_id": self.end_ids, "suppress_tokens": self.suppressed_ids}
        self._wrapper = self.model = self.drafter = None
        self.is_borrowed = False


def _check_arguments(model: Any, speculate: Any, has_placement: bool, place: Place | None) -> None:
    is_borrowed = not isinstance(model, _Name)
    if not isinstance(model, _Name | nn.Module | ForeignModel):
        raise TypeError(f"model must be a loaded model, a Hugging Face name or a folder, not {type(model).__name__}")
    if place is not None and (is_borrowed or isinstance(speculate, nn.Module)):
        raise ValueError("with tensor_parallel, each rank loads for itself; give models by name or folder")
    if is_borrowed and has_placement:
        raise ValueError("device and dtype are for a model given by name; convert a loaded one with model.to(...)")
    if is_draft_model(speculate) and not isinstance(speculate, _Name | nn.Module):
        raise TypeError(f"speculate must be 'self', 'ngram', False, a loaded model or its name, not {speculate!r}")


def _adapted_linears(config: Any, place: Place | None, model: Model, source: Source | None) -> list[Linear]:
    if not model.spec.is_built_in:
        raise ValueError("adapters can be chosen for each request only on a built-in architecture")
    return adapted_linears(config, model.spec.dtype, place, source)


def _with_own_tensors(decoders: list[Decoder]) -> list[Decoder]:
    """Quantised decoders, with copies of the tensors that they still share with the original models."""
    copies: dict[object, Tensor] = {}
    for weight in tree_leaves(decoders, lambda part: isinstance(part, Quantised | Mxfp4 | Packed)):
        if isinstance(weight, tuple):  # its codes and scales, or its packed form, need no copy
            made = weight[2:] if isinstance(weight, Packed) else weight[:2]
            copies |= {placement(tensor): tensor for tensor in made}

    def copy(tensor: Tensor) -> Tensor:  # tied weights stay one
        if (key := placement(tensor)) not in copies:
            copies[key] = tensor.detach().clone()
        return copies[key]

    with outside_inference_mode():
        copied: list[Decoder] = tree_map_only(Tensor, copy, decoders)
    return copied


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

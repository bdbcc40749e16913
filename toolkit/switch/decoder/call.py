"""Reads the arguments that `generate` prepared, and decides whether we can honour all of them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphswitch.core.media import Media
from graphswitch.core.sharing import SharedCore, core_of
from graphswitch.core.speculation import Speculator
from graphswitch.models.borrowing import load
from graphswitch.models.inspection.adapters import adapters_by_row
from graphswitch.models.inspection.provenance import is_library_code
from graphswitch.models.inspection.registry import description_of
from graphswitch.models.internals import (
    GenerationConfig,
    LogitsProcessorList,
    StoppingCriteriaList,
)
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.parts import windows_of
from graphswitch.models.protocol import Adapter, ModelSpec
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import Scope, active_scope, current_quantisation
from graphswitch.switch.arguments import asks_for_something

from .callbacks import users_callbacks
from .checks import check_padding, check_tokens, check_torch_state, has_padding_after_a_token
from .images import coordinates_in, media_arguments, read_media
from .paged_cache import CACHE_NAMES, check_cache

_HARMLESS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer", *CACHE_NAMES)
SKIPPED_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
"""Stock's loop calls these methods and ours does not, so ours cannot run a model in which one is replaced."""


class InvalidPrompt(ValueError, RuntimeError):
    """Also a RuntimeError, which is what stock transformers fails with on such a prompt."""


@dataclass(frozen=True)
class Call:
    """One `generate` call that we can run.

    Attributes:
        callbacks: the processors, criteria and streamer that are the user's own, or call the user's code.
        speculator: for transformers' assisted generation, whose streamer gets a step's tokens together.
        runs_user_code: between its steps, code runs that could change the model.
    """

    module: Any
    model: LoadedModel
    core: SharedCore
    began: float
    callbacks: Sequence[object]
    runs_user_code: bool
    input_ids: Tensor  # [rows, width], padded
    mask: Tensor  # [rows, width], True for real tokens
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: Any
    cache_name: str | None  # the result's field for the cache, if there is a cache
    cache: Any
    media: Sequence[Media | None]
    adapters: Sequence[Adapter]
    arguments: Mapping[str, Any]  # that stock's loop would give the model
    speculator: Speculator | None = None

    @property
    def returns_cache(self) -> bool:
        """Whether the caller gets a cache back: in the result, or by our updating the one that it passed."""
        if self.cache is None:
            return False
        return bool(self.config.return_dict_in_generate or vars(self.cache).get("_is_user_defined"))

    @property
    def pads_finished_rows(self) -> bool:
        """Stock pads a finished row only if a criterion has end tokens. Otherwise the row goes on generating."""
        return any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)

    @property
    def pad_id(self) -> int:
        if self.config._pad_token_tensor is None:
            raise ValueError("a row has ended before the others, but there is no token to pad it; set pad_token_id")
        return int(self.config._pad_token_tensor)


def prepare(
    model: nn.Module,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Call:
    """Takes the arguments of `GenerationMixin._sample`. Raises Unsupported if our loop cannot run the call."""
    began, scope = time.perf_counter(), active_scope()
    callbacks = users_callbacks(logits_processor, stopping_criteria, streamer)
    runs_user_code = bool(callbacks or (scope and scope.observer))
    loaded = load(model, current_quantisation(), watch=runs_user_code, afresh=True)
    decoder = loaded.decoder
    check_torch_state()
    _check_skipped_methods(model)
    outputs = {name: getattr(generation_config, name) for name in ("output_attentions", "output_hidden_states")}
    _check_arguments(model, model_kwargs | outputs | {"synced_gpus": synced_gpus})
    _check_prompt(input_ids, loaded.spec)

    cache_name = next((name for name in CACHE_NAMES if model_kwargs.get(name) is not None), None)
    cache = None if cache_name is None else model_kwargs[cache_name]
    past = 0 if cache is None else check_cache(cache, loaded, len(input_ids))
    position_ids = model_kwargs.get("position_ids")
    coordinates = coordinates_in(position_ids, decoder, input_ids.shape)
    mask = _read_mask(input_ids, model_kwargs.get("attention_mask"), position_ids if coordinates is None else None)
    is_real = mask.cpu().numpy()
    if past >= input_ids.shape[1] or (past and not _covers_the_cache(model_kwargs, generation_config, input_ids)):
        raise Unsupported("input_ids does not begin with the cached tokens")
    if any(windows_of(decoder)) and has_padding_after_a_token(is_real):
        raise Unsupported("a sliding window counts padding")
    if coordinates is not None and (coordinates[..., -1] != coordinates[0, :, -1]).any():
        raise Unsupported("a prompt ends within an image")
    check_padding(decoder, is_real, past)
    media = read_media(model, decoder, input_ids[:, past:].cpu().numpy(), is_real, coordinates, model_kwargs)
    return Call(
        module=model,
        model=loaded,
        core=core_of(model, loaded.spec),
        began=began,
        callbacks=callbacks,
        runs_user_code=runs_user_code,
        input_ids=input_ids,
        mask=mask,
        processors=logits_processor,
        criteria=stopping_criteria,
        config=generation_config,
        streamer=streamer,
        cache_name=cache_name,
        cache=cache,
        media=media,
        adapters=adapters_by_row(model, loaded, len(input_ids)),
        arguments=model_kwargs,
    )


def _check_skipped_methods(model: nn.Module) -> None:
    """A model whose code predates transformers' caches has such methods in its class, and its description knows."""
    for name in SKIPPED_METHODS:
        if is_library_code(getattr(model, name)):
            continue
        if name in vars(model) or not description_of(model).keeps_no_cache:
            raise Unsupported(f"the model's {name} has been replaced by other code")


def _check_arguments(model: nn.Module, arguments: Mapping[str, Any]) -> None:
    understood = *_HARMLESS, *media_arguments(model, is_encoded=True)
    for name, value in arguments.items():
        if name not in understood and asks_for_something(name, value):
            raise Unsupported(f"generate's argument {name} is not supported")


def reloaded(call: Call, scope: Scope) -> LoadedModel | None:
    """The call's model as it is now, or None if the core cannot go on with it."""
    try:
        model = load(call.module, current_quantisation(), watch=True)
    except Unsupported as unsupported:
        scope.count_way(None, [f"it went on with its own code, because {unsupported}"])
        return None
    return model if model is call.model or call.core.cache.suits(model.spec) else None


def _check_prompt(input_ids: Tensor, spec: ModelSpec) -> None:
    if input_ids.numel() == 0:
        raise InvalidPrompt(f"the prompt is empty (input_ids has shape {list(input_ids.shape)}); give it a token")
    if input_ids.ndim != 2 or input_ids.dtype not in (torch.int64, torch.int32):
        found = f"{input_ids.dtype} of shape {list(input_ids.shape)}"
        raise InvalidPrompt(f"input_ids must be integers of shape [rows, tokens], but is {found}")
    if input_ids.device != spec.device:
        raise Unsupported(f"input_ids is on {input_ids.device}, but the model is on {spec.device}; move it there")
    check_tokens(int(input_ids.min()), int(input_ids.max()), spec.vocab)


def _covers_the_cache(model_kwargs: dict[str, Any], config: GenerationConfig, input_ids: Tensor) -> bool:
    """`generate` drops a mask of all ones, and notes its length."""
    return model_kwargs.get("attention_mask") is not None or getattr(config, "_mask_length", -1) == input_ids.shape[1]


def _read_mask(input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    mask = torch.ones_like(input_ids, dtype=torch.bool)
    if attention_mask is not None:
        mask = attention_mask == 1
        is_like_the_ids = mask.shape == input_ids.shape and mask.device == input_ids.device
        if not is_like_the_ids or not (mask | (attention_mask == 0)).all():
            raise Unsupported("attention_mask must be zeros and ones in the shape of input_ids, and on its device")
    if not mask[:, -1].all():
        raise Unsupported("a row ends in padding; set the tokenizer's padding_side to 'left'")
    if position_ids is not None:
        fits = position_ids.shape in (mask.shape, (1, mask.shape[1]))
        if not fits or (mask & (position_ids != mask.cumsum(1) - 1)).any():
            raise Unsupported("custom position_ids are not supported")
    return mask

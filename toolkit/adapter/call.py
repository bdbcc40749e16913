"""Reads the arguments that `generate` prepared, and decides whether we can honour all of them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.cache_utils import DynamicLayer

from graphswitch.engine.resources import Resources, resources_of
from graphswitch.engine.speculation import Speculator
from graphswitch.models import read_model
from graphswitch.models.decoder import Decoder
from graphswitch.models.reading import Unsupported, is_library_code

_CACHE_NAMES = ("cache", "past_key_values")  # in newer and older transformers
_HARMLESS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer", *_CACHE_NAMES)
_SKIPPED_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")


class InvalidPrompt(ValueError, RuntimeError):
    """Also a RuntimeError, which is what stock transformers fails with on such a prompt."""


@dataclass(frozen=True)
class Call:
    """One `generate` call that we can run."""

    model: nn.Module
    decoder: Decoder
    resources: Resources
    input_ids: Tensor  # [rows, width], padded
    mask: Tensor  # [rows, width], True for real tokens
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: Any
    cache_name: str | None  # under which the result carries a cache, if it has one
    speculator: Speculator | None = None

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
    """Takes the arguments of `GenerationMixin._sample`. Raises Unsupported before anything has been changed."""
    decoder = read_model(model)
    if torch.is_grad_enabled():
        raise Unsupported("gradients are enabled; generate under torch.no_grad()")
    if torch._C._is_any_autocast_enabled():
        raise Unsupported("autocast is enabled; convert the model with model.to(dtype) instead")
    for name in _SKIPPED_METHODS:
        if not is_library_code(getattr(model, name)):
            raise Unsupported(f"the model's {name} has been replaced by other code")
    asked = {name: getattr(generation_config, name) for name in ("output_attentions", "output_hidden_states")}
    for name, value in (model_kwargs | asked | {"synced_gpus": synced_gpus}).items():
        if name not in _HARMLESS and value is not None and value is not False:
            raise Unsupported(f"generate's argument {name} is not supported")
    cache_name = next((name for name in _CACHE_NAMES if model_kwargs.get(name) is not None), None)
    if cache_name is not None:
        _check_cache(model_kwargs[cache_name])
    _check_prompt(input_ids, len(decoder.embedding), decoder.embedding.device)
    mask = _read_mask(input_ids, model_kwargs.get("attention_mask"), model_kwargs.get("position_ids"))
    return Call(
        model,
        decoder,
        resources_of(model, decoder),
        input_ids,
        mask,
        logits_processor,
        stopping_criteria,
        generation_config,
        streamer,
        cache_name,
    )


def _check_cache(cache: Any) -> None:
    if getattr(cache, "_is_user_defined", False):
        raise Unsupported("a cache was passed in; leave it out, and generate makes its own")
    if type(cache) is not DynamicCache or cache.offloading or any(type(x) is not DynamicLayer for x in cache.layers):
        raise Unsupported("only the default cache is supported; leave cache_implementation and sliding_window unset")


def _check_prompt(input_ids: Tensor, vocab: int, device: torch.device) -> None:
    if input_ids.numel() == 0:
        raise InvalidPrompt(f"the prompt is empty (input_ids has shape {list(input_ids.shape)}); give it a token")
    if input_ids.ndim != 2 or input_ids.dtype not in (torch.int64, torch.int32):
        found = f"{input_ids.dtype} of shape {list(input_ids.shape)}"
        raise InvalidPrompt(f"input_ids must be integers of shape [rows, tokens], but is {found}")
    if input_ids.device != device:
        raise Unsupported(f"input_ids is on {input_ids.device}, but the model is on {device}; move it there")
    if (outside := input_ids[(input_ids < 0) | (input_ids >= vocab)]).numel():
        raise IndexError(
            f"token id {int(outside[0])} is out of range: the model's ids are 0 to {vocab - 1:,}; "
            "check that the tokenizer is the model's own"
        )


def _read_mask(input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask == 1
    if attention_mask is not None and (
        mask.shape != input_ids.shape or mask.device != input_ids.device or not (mask | (attention_mask == 0)).all()
    ):
        raise Unsupported("attention_mask must be zeros and ones in the shape of input_ids, and on its device")
    if not mask[:, -1].all():
        raise Unsupported("a row ends in padding; set the tokenizer's padding_side to 'left'")
    if position_ids is not None and (
        position_ids.shape not in (mask.shape, (1, mask.shape[1]))
        or (mask & (position_ids != mask.cumsum(1) - 1)).any()
    ):
        raise Unsupported("custom position_ids are not supported")
    return mask

"""A prompt with images, as a processor of transformers' makes it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphswitch.core.media import Media
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.architectures.multimodal import multimodal_description
from graphswitch.models.inspection.registry import DESCRIPTIONS
from graphswitch.models.inspection.shallow_copy import shallow_copy
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.protocol import Model
from graphswitch.models.unsupported import Unsupported
from graphswitch.switch.decoder.images import coordinates_in, encoded, media_arguments, own_position_ids, read_media


def ids_in(inputs: Mapping[str, Any]) -> list[int]:
    ids, mask = torch.as_tensor(inputs["input_ids"]), torch.as_tensor(inputs.get("attention_mask", 1))
    if ids.shape[:-1] not in ((), (1,)) or not mask.all():
        raise ValueError("give the processor one prompt at a time, with no padding, and the engine a list of those")
    return ids.flatten().tolist()


def towers_of(model: Any) -> Any:
    """A multimodal model without its language model, which can then be freed. None for a model of text alone."""
    if type(model).__name__ not in DESCRIPTIONS or (description := multimodal_description(model)) is None:
        return None
    model_copy = shallow_copy(model)
    model_copy.lm_head = nn.Identity()
    setattr(model_copy.model, description.inner, nn.Identity())
    return model_copy


def media_in(
    inputs: Mapping[str, Any], ids: list[int], towers: Any, model: Model, check: Callable[[], None] | None
) -> Media | None:
    """Runs the vision tower, in the current scope. That may take minutes, so `check` can raise between its layers."""
    given = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    decoder = model.decoder if isinstance(model, LoadedModel) else None
    known = [] if towers is None or decoder is None else media_arguments(towers, is_encoded=False)
    if unknown := sorted(given.keys() - known):
        raise ValueError(f"the engine cannot give this model the prompt's {unknown[0]}")
    if not given or decoder is None:
        return None
    has_tensors = all(isinstance(value, Tensor | list | dict) for value in given.values())
    if not has_tensors or not isinstance(inputs["input_ids"], Tensor):
        raise ValueError('the prompt must be of tensors; give the processor return_tensors="pt"')
    given = {name: value.to(decoder.device) if isinstance(value, Tensor) else value for name, value in given.items()}
    if check is not None:
        towers = shallow_copy(towers)
        for module in towers.modules():
            module.register_forward_pre_hook(lambda *_: check())
    row = torch.tensor([ids], device=decoder.device)
    try:
        with outside_inference_mode(), torch.no_grad():
            coordinates = coordinates_in(own_position_ids(towers, row, given), decoder, row.shape)
            [media] = read_media(
                towers, decoder, np.array([ids]), np.ones(row.shape, bool), coordinates, encoded(towers, given)
            )
    except Unsupported as unsupported:
        raise ValueError(f"the prompt's images cannot be read: {unsupported}") from None
    return media

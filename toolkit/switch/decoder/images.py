"""Reads a multimodal model's arguments into each row's media. The vision tower runs the model's own code."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphswitch.core.media import Array, Media
from graphswitch.models.architectures.multimodal import multimodal_description
from graphswitch.models.internals import reason_for
from graphswitch.models.parts import Decoder, windows_of
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.torch_internals import tree_leaves

ENCODED = "mm_encoder_outputs"
_TOWER_INPUTS = (
    "pixel_values",
    "pixel_values_videos",
    "pixel_attention_mask",
    "image_grid_thw",
    "video_grid_thw",
    "second_per_grid_ts",
    "image_sizes",
    "image_position_ids",
    "video_position_ids",
    "num_frames_per_video",
)


def media_arguments(model: Any, is_encoded: bool) -> list[str]:
    """The names of the image and video arguments that we handle. Once they are encoded, pixels are not among them."""
    if (description := multimodal_description(model)) is None:
        return []
    names = [name for name in _TOWER_INPUTS if not (is_encoded and name.startswith("pixel_values"))]
    return [ENCODED, description.token_types, *names]


def encoded(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with the tower's results in place of its inputs, as `generate` makes them."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if not any(name.startswith("pixel_values") for name in given):
        return given
    if not hasattr(model, "_prepare_multimodal_encoder_kwargs_for_generation"):
        raise Unsupported(reason_for("way to encode images apart from a call"))
    if ENCODED in given:
        raise Unsupported("its images cannot be encoded apart from the call")
    result: dict[str, Any] = model._prepare_multimodal_encoder_kwargs_for_generation(given)
    return result


def own_position_ids(model: Any, input_ids: Tensor, arguments: Mapping[str, Any]) -> Tensor | None:
    """The positions that a Qwen model computes when it is given none, from this call's images or its last call's."""
    if (compute := getattr(model.base_model, "compute_3d_position_ids", None)) is None:
        return None
    given = {**arguments, "input_ids": input_ids, "inputs_embeds": input_ids.new_empty(*input_ids.shape, 0)}
    position_ids: Tensor | None = compute(**{name: given.get(name) for name in inspect.signature(compute).parameters})
    return position_ids


def coordinates_in(position_ids: Any, decoder: Decoder, shape: tuple[int, ...]) -> Array | None:
    """Multimodal RoPE's positions [3, rows, columns], or None. Of four kinds, the first is only for the mask."""
    if not isinstance(position_ids, Tensor) or position_ids.ndim != 3 or not any(rope.axes for rope in decoder.ropes):
        return None
    kinds, rows, columns = position_ids.shape
    if position_ids.is_floating_point() or kinds not in (1, 3, 4) or rows not in (1, shape[0]) or columns != shape[1]:
        raise Unsupported("position_ids must be integers in the shape of the input")
    return np.broadcast_to(position_ids[-3:].cpu().numpy().astype(np.int64), (3, *shape))


def read_media(
    model: Any, decoder: Decoder, ids: Array, mask: Array, coordinates: Array | None, arguments: Mapping[str, Any]
) -> list[Media | None]:
    """The media of each row of `mask`. `ids` and `coordinates` cover only its last columns, as the rest are cached."""
    if coordinates is None and multimodal_description(model) is None:
        return [None] * len(mask)
    past, whole = mask.shape[1] - ids.shape[1], _seen_whole(model, decoder, arguments, mask.shape)
    order, vectors = _image_tokens(model, decoder, ids, arguments.get(ENCODED) or {})
    order = np.pad(order, ((0, 0), (past, 0)), constant_values=-1)
    if ((order >= 0) | whole)[~mask].any() or (past and whole.any()):
        raise Unsupported("image tokens that are masked, or see each other after a filled cache, are not supported")
    if coordinates is not None:
        coordinates = np.pad(coordinates, ((0, 0), (0, 0), (mask.shape[1] - coordinates.shape[2], 0)))
    rows: list[Media | None] = []
    for row, real in enumerate(mask):
        places, ahead = np.flatnonzero(order[row, real] >= 0), _ahead(whole[row])[real]
        media = Media(places, vectors[order[row, real][places]])
        if coordinates is not None and (coordinates[:, row, real] != np.arange(real.sum())).any():
            media.coordinates = coordinates[:, row, real]
        if ahead.any():
            media.ahead = ahead
        is_text = not len(places) and media.coordinates is None and media.ahead is None
        rows.append(None if is_text else media)
    return rows


def _image_tokens(model: Any, decoder: Decoder, ids: Array, outputs: Any) -> tuple[Array, Tensor]:
    """Each token's number among the vectors, or -1, and the vectors [count, 1 + layers, hidden]."""
    order, hidden = np.full(ids.shape, -1), decoder.hidden_size
    parts: list[Tensor] = []
    if not isinstance(outputs, dict) or outputs.keys() - {"image", "video"}:
        raise Unsupported(f"{ENCODED} must be a dict of images and videos")
    for modality, output in outputs.items():
        if output is not None:
            layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            flat = [torch.cat([part.reshape(-1, part.shape[-1]) for part in tree_leaves(each)]) for each in layers]
            places = ids == getattr(model.config, f"{modality}_token_id", None)
            if flat[0].shape != (places.sum(), hidden):
                raise Unsupported(f"there are {places.sum():,} {modality} tokens, but vectors for {len(flat[0]):,}")
            order[places] = np.arange(places.sum()) + sum(len(part) for part in parts)
            parts.append(torch.stack(flat, dim=1).detach().to(decoder.device, decoder.dtype))
    return order, torch.cat(parts) if parts else decoder.final_norm.weight.new_empty(0, 1, hidden)


def _seen_whole(model: Any, decoder: Decoder, arguments: Mapping[str, Any], shape: tuple[int, ...]) -> Array:
    """Which tokens belong to an image whose tokens see each other both ways."""
    description = multimodal_description(model)
    types = None if description is None else arguments.get(description.token_types)
    sees_ahead = any(getattr(layer.attention, "sees_ahead", False) for layer in decoder.layers)
    if description is None or types is None or not sees_ahead:
        return np.zeros(shape, bool)
    whole = np.isin(types.cpu().numpy(), description.whole_types)
    if whole.any() and whole.shape != shape:
        raise Unsupported(f"{description.token_types} must have the shape of the input")
    if description.sees_whole_images and whole.any():
        longest = 1 + max(_ahead(row).max() for row in whole)
        if any(0 < window < longest for window in windows_of(decoder)):
            raise Unsupported(f"an image of {longest:,} tokens is longer than its sliding window")
    return whole if whole.shape == shape else np.zeros(shape, bool)


def _ahead(is_whole: Array) -> Array:
    """For each token of a run of true ones, how many of that run follow it."""
    index, ends = np.arange(len(is_whole)), np.append((~is_whole).nonzero()[0], len(is_whole))
    ahead: Array = np.maximum(ends[ends.searchsorted(index)] - index - 1, 0)
    return ahead

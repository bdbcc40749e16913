"""Weights in FP8 with their scales. No kernel multiplies those, so they are widened as they are read."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphswitch.ops.runtime.integers import ceil_div

from .stored import Stored

_SCALES = "_scale_inv", "_scale"  # despite its name, the first multiplies too
_FOR_ACTIVATIONS = "input_scale", "activation_scale", "input_scale_ub"


class Fp8Tensor:
    """It has one scale, or one for each row, or one for each block of rows and columns."""

    dtype: Any = torch.bfloat16

    def __init__(self, name: str, codes: Stored, scales: Stored, block: Sequence[int] | None) -> None:
        self._name, self._codes, self._scales, self.shape = name, codes, scales, codes.shape
        dims = len(self.shape)
        self._counts = (*scales.shape, *[1] * (dims - len(scales.shape)))  # of the scales along each dim
        sizes = (*[1] * (dims - 2), *(block or (1, 1)))
        misfit = f"the scales of {name} have the shape {list(scales.shape)}, which does not fit it"
        if len(self._counts) != dims or len(sizes) != dims:
            raise ValueError(misfit)
        self._block = [
            whole if count == 1 else size for whole, count, size in zip(self.shape, self._counts, sizes, strict=True)
        ]
        if self._counts != tuple(map(ceil_div, self.shape, self._block)):
            raise ValueError(misfit)

    def __getitem__(self, box: tuple[slice, ...]) -> Tensor:
        scales = self._scales[(slice(None),) * len(self._scales.shape)].float().view(self._counts)
        for dim, (part, whole, size) in enumerate(zip(box, self.shape, self._block, strict=True)):
            if self._counts[dim] > 1:
                scales = scales.index_select(dim, torch.arange(whole)[part] // size)
        values: Tensor = self._codes[box].float() * scales
        if not values.isfinite().all():
            raise ValueError(f"{self._name} holds inf or nan")
        return values


def is_fp8(settings: Mapping[str, Any]) -> bool:
    if (method := settings.get("quant_method")) != "compressed-tensors":
        return method in ("fp8", "fbgemm_fp8")
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    return {(scheme.get("type"), scheme.get("num_bits")) for scheme in schemes} == {("float", 8)}


def with_fp8_tensors(tensors: Mapping[str, Stored], settings: Mapping[str, Any]) -> dict[str, Stored]:
    """Each weight and its scales become one tensor. Activations are not rounded, so their scales are spare."""
    if settings.get("transform_config"):
        raise ValueError("compressed-tensors with a transform_config is not supported")
    blocks = (group["weights"].get("block_structure") for group in (settings.get("config_groups") or {}).values())
    block = settings.get("weight_block_size") or next(filter(None, blocks), None)
    stored = {key: tensor for key, tensor in tensors.items() if not key.endswith(_FOR_ACTIVATIONS)}
    for key, tensor in tensors.items():
        if tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            if (scales := next((key + end for end in _SCALES if key + end in stored), None)) is None:
                raise ValueError(f"{key} is in FP8, but has no scales")
            stored[key] = Fp8Tensor(key, tensor, stored.pop(scales), block)
    return stored

"""gpt-oss's experts, which llama.cpp's converter has taken apart, as the tensors of its MXFP4 checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .blocks import READERS
from .file import FloatTensor, TensorInfo

_BLOCK_BYTES = 17  # an exponent, and 32 codes


class Expert:
    """One expert's blocks, scales or bias. With a gate and an up, their rows take turns."""

    def __init__(self, sources: Sequence[TensorInfo], expert: int, part: str, shape: Sequence[int]) -> None:
        if part != "bias" and (kinds := {info.kind for info in sources}) != {"MXFP4"}:
            raise ValueError(f"gpt-oss's experts must be in MXFP4, but {sources[0].name} is in {min(kinds)}")
        self._sources, self._expert, self._part, self.shape = sources, expert, part, tuple(shape)
        self.dtype: Any = torch.float32 if part == "bias" else torch.uint8
        weights = sum(torch.Size(info.shape[1:]).numel() for info in sources)
        if weights != torch.Size(shape).numel() * {"bias": 1, "blocks": 2, "scales": 32}[part]:
            raise ValueError(f"{sources[0].name} does not have the shape that the metadata gives")

    def __getitem__(self, box: Any) -> Tensor:
        return torch.stack([self._read(info) for info in self._sources], 1).flatten(0, 1)[box]

    def _read(self, info: TensorInfo) -> Tensor:
        if self._part == "bias":
            return FloatTensor(info)[self._expert : self._expert + 1][0]
        blocks = info.read(self._expert, self._expert + 1).view(info.shape[1], -1, _BLOCK_BYTES)
        if self._part == "scales":
            return blocks[..., 0]
        codes = READERS["MXFP4"](blocks).codes.view(*blocks.shape[:2], -1, 2)
        return codes[..., 0] | codes[..., 1] << 4

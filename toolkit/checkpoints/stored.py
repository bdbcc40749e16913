"""The tensors of a name's or a folder's safetensors files. Opening them reads only their headers."""

import json
import os
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_DTYPES |= {"U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}


class Stored(Protocol):
    """Indexed by slices, it reads those values."""

    shape: tuple[int, ...]
    dtype: Any  # torch's, or else the file's name for it

    def __getitem__(self, box: Any, /) -> Tensor: ...


class _Slice:
    def __init__(self, stored: Any) -> None:
        self._stored, self.shape = stored, tuple(stored.get_shape())
        self.dtype: Any = _DTYPES.get(stored.get_dtype(), stored.get_dtype())

    def __getitem__(self, box: Any) -> Tensor:
        values: Tensor = self._stored[box]
        return values


def open_tensors(name: str | os.PathLike[str], is_mapped: bool = True) -> dict[str, Stored]:
    """A file that is copied whole is better not mapped, since its pages would count as memory beside their copy."""
    files: list[Any] = [safe_open(path, "pt", backend="mmap" if is_mapped else "pread") for path in _paths(name)]
    return {key: _Slice(file.get_slice(key)) for file in files for key in file.keys()}  # noqa: SIM118


def _paths(name: str | os.PathLike[str]) -> list[Any]:
    if whole := cached_file(name, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
        return [whole]
    if not (index := cached_file(name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)):
        raise ValueError("only safetensors can be read in parts, and it has none; save it again with save_pretrained")
    return [
        cached_file(name, part) for part in sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    ]

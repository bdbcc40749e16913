"""The tensors of a name's or a folder's safetensors files. Opening them reads only their headers."""

import json
import math
import os
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from .files import weight_files

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Stored(Protocol):
    """A tensor in a file. Indexing by slices reads those values."""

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


class _Unmapped(_Slice):
    """For a file that is copied whole: mapped, its pages would count as memory beside their copy.

    Without a mapping, safetensors reads a whole tensor to give a few rows. So it checks the header, and we read them.
    """

    def __init__(self, stored: Any, path: Path, offset: int) -> None:
        super().__init__(stored)
        self._path, self._offset = path, offset

    def __getitem__(self, box: Any) -> Tensor:
        if not self.shape or not all(self.shape):
            return super().__getitem__(box)
        rows, *rest = box if isinstance(box, tuple) else (box,)
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        values = read_bytes(self._path, self._offset + start * row_bytes, (stop - start) * row_bytes)
        return values.view(self.dtype).view(-1, *self.shape[1:])[(slice(None), *rest)]


def read_bytes(path: Path, offset: int, count: int) -> Tensor:
    data = torch.empty(count, dtype=torch.uint8)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.numpy().data) < count:
            raise ValueError("the file is cut short")
    return data


def open_tensors(name: str | os.PathLike[str], is_mapped: bool = True) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    if not (paths := weight_files(name)):
        raise ValueError("only safetensors can be read in parts, and it has none; save it again with save_pretrained")
    for path in paths:
        file: Any = safe_open(path, "pt", backend="mmap" if is_mapped else "pread")
        header_bytes = int(read_bytes(path, 0, 8).view(torch.int64))
        header = json.loads(read_bytes(path, 8, header_bytes).numpy().tobytes())
        for key, entry in header.items():
            if key in tensors:
                raise ValueError(f"{key} is in two of its files")
            if key != "__metadata__":
                stored, offset = file.get_slice(key), 8 + header_bytes + entry["data_offsets"][0]
                tensors[key] = _Slice(stored) if is_mapped else _Unmapped(stored, path, offset)
    return tensors

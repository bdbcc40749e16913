"""A GGUF file's metadata, and its tensors, which are read when they are indexed."""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from graphswitch.checkpoints.stored import read_bytes
from graphswitch.models.quantised.coded import CodedMatrix, Codes

from .blocks import READERS

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CUT = "the file is cut short, or is damaged"
_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY


class _Reader(gguf.GGUFReader):
    """The package's own believes every count, and takes seconds to make an array for each token of a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError(_CUT)
        self.data = self.data.view(np.ndarray)  # type: ignore[assignment]  # slices of a memmap are slow to make
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """An array comes as one part. Of strings only the bytes are taken, since the tokenizer reads those itself."""
        if raw_type != _ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).tobytes())
        start = end = orig_offs + 12
        if kind != _STRING:
            values = self._get(start, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count)
            return 12 + values.nbytes, [self._get(orig_offs, np.uint8, 12), values], [1], [_ARRAY, kind]
        memory = self.data.data
        for _ in range(count):
            if (end := end + 8 + int.from_bytes(memory[end : end + 8], "little")) > len(memory):
                raise ValueError(_CUT)
        return end - orig_offs, [self._get(orig_offs, np.uint8, end - orig_offs)], [0], [_ARRAY, _STRING]


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor's rows lie, and what makes them transformers'.

    Attributes:
        rows, columns: the stored index of each of transformers'.
    """

    path: Path
    name: str
    kind: str
    shape: tuple[int, ...]
    offset: int
    rows: Tensor | None = None
    columns: Tensor | None = None

    @property
    def row_bytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return math.prod(self.shape[1:]) // weights * size

    def read(self, start: int, stop: int) -> Tensor:
        """uint8 [rows, bytes]. The file is not mapped, since its pages would count as memory beside their copy."""
        wanted = None if self.rows is None else self.rows[start:stop]
        first, end = (start, stop) if wanted is None else (int(wanted.min()), int(wanted.max()) + 1)
        stored = read_bytes(self.path, self.offset + first * self.row_bytes, (end - first) * self.row_bytes)
        stored = stored.view(end - first, -1)
        return stored if wanted is None else stored[wanted - first]


class Header(NamedTuple):
    metadata: Mapping[str, Any]  # without its lists of strings
    tensors: Mapping[str, TensorInfo]


class Floats:
    def __init__(self, info: TensorInfo, change: Callable[[Tensor], Tensor] | None = None) -> None:
        self._info, self._change, self.shape = info, change, info.shape
        self.dtype: Any = _FLOATS[info.kind]

    def __getitem__(self, box: tuple[slice, ...]) -> Tensor:
        values = self._info.read(*box[0].indices(self.shape[0])[:2]).view(self.dtype).view(-1, *self.shape[1:])
        values = values if self._info.columns is None else values[:, self._info.columns]
        return (values if self._change is None else self._change(values.float()))[(slice(None), *box[1:])]


class Blocks(CodedMatrix):
    def __init__(self, info: TensorInfo) -> None:
        self._info, self.name, self.shape = info, info.name, info.shape
        self._order = None if info.columns is None else info.columns.argsort()

    def rows(self, start: int, stop: int) -> Codes:
        size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self._info.kind]][1]
        codes = READERS[self._info.kind](self._info.read(start, stop).unflatten(1, (-1, size)))
        return codes if self._order is None else codes.in_order(self._order)


def read_header(path: Path) -> Header:
    """Raises ValueError for a type that we lack. Opening a model asks several times, so the result is cached."""
    stat = path.stat()
    return _parsed_header(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(4)
def _parsed_header(path: Path, *version: int) -> Header:
    reader = _Reader(path)
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise ValueError("big-endian GGUF files are not supported")
    metadata = {
        name: field.parts[-1].tolist() if field.types[0] == _ARRAY else field.contents()
        for name, field in reader.fields.items()
        if field.types[1:] != [_STRING] and not name.endswith((".scores", ".token_type"))
    }
    if metadata.get("split.count", 1) > 1:
        raise ValueError("it is one part of a model; join the parts with llama-gguf-split --merge")
    tensors = {
        t.name: TensorInfo(path, t.name, t.tensor_type.name, tuple(reversed(t.shape.tolist())), t.data_offset)
        for t in reader.tensors
    }
    if lacking := sorted({info.kind for info in tensors.values()} - {*_FLOATS, *READERS}):
        raise ValueError(
            f"its type {' and '.join(lacking)} is not supported; these are: {', '.join([*_FLOATS, *READERS])}"
        )
    end = 0
    for info in sorted(tensors.values(), key=lambda each: each.offset):  # so it cannot claim more than it holds
        if info.offset < end or not math.prod(info.shape) or (info.kind in READERS and len(info.shape) < 2):
            raise ValueError(f"{info.name} is empty, is no matrix, or lies over another tensor")
        end = info.offset + info.shape[0] * info.row_bytes
    if end > len(reader.data):
        raise ValueError(_CUT)
    return Header(metadata, tensors)


def opened(info: TensorInfo, change: Callable[[Tensor], Tensor] | None = None) -> Floats | Blocks:
    return Floats(info, change) if info.kind in _FLOATS else Blocks(info)

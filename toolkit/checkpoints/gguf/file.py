"""A GGUF file's metadata, and its tensors, which are read when they are indexed."""

import math
import mmap
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from graphswitch.checkpoints.stored import read_bytes
from graphswitch.models.quantised.coded import CodedMatrix, Codes
from graphswitch.ops.runtime.integers import round_up

from .blocks import READERS
from .parts import parts_of

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TRUNCATED = "the file is cut short, or is damaged"
_FOR_THE_TOKENIZER = ".scores", ".token_type"
_STRUCT_CODES = {
    gguf.GGUFValueType.UINT8: "B",
    gguf.GGUFValueType.INT8: "b",
    gguf.GGUFValueType.UINT16: "H",
    gguf.GGUFValueType.INT16: "h",
    gguf.GGUFValueType.UINT32: "I",
    gguf.GGUFValueType.INT32: "i",
    gguf.GGUFValueType.UINT64: "Q",
    gguf.GGUFValueType.INT64: "q",
    gguf.GGUFValueType.FLOAT32: "f",
    gguf.GGUFValueType.FLOAT64: "d",
    gguf.GGUFValueType.BOOL: "?",
}


def _block_sizes(kind: str) -> tuple[int, int]:
    """The weights and the bytes in one block of a ggml type."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


class _Cursor:
    """Reads a header's values in turn.

    The gguf package's reader believes every count, and takes seconds to make an array for each token of a vocabulary.
    """

    def __init__(self, data: mmap.mmap, reads_strings: bool) -> None:
        self._data, self._reads_strings, self.at = data, reads_strings, 0

    def numbers(self, code: str, count: int) -> list[Any]:
        start = self._skip(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack_from(f"<{count}{code}", self._data, start))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        start = self._skip(self.number("Q"))
        return self._data[start : self.at].decode(errors="backslashreplace")

    def value(self) -> Any:
        """None for a list of strings, unless they are wanted. Only a tokenizer needs them."""
        kind = gguf.GGUFValueType(self.number("I"))
        if kind != gguf.GGUFValueType.ARRAY:
            return self.string() if kind == gguf.GGUFValueType.STRING else self.number(_STRUCT_CODES[kind])
        kind, count = gguf.GGUFValueType(self.number("I")), self.number("Q")
        if kind in _STRUCT_CODES:
            return self.numbers(_STRUCT_CODES[kind], count)
        if kind != gguf.GGUFValueType.STRING:
            raise ValueError("its metadata has a list of lists, which is not supported")
        if self._reads_strings:
            return [self.string() for _ in range(count)]
        for _ in range(count):
            self._skip(8 + int.from_bytes(self._data[self.at : self.at + 8], "little"))
        return None

    def _skip(self, size: int) -> int:
        """Returns the position before the skip."""
        if self.at + size > len(self._data):
            raise ValueError(_TRUNCATED)
        self.at += size
        return self.at - size


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor's rows lie, and how to put them in transformers' order.

    Attributes:
        kind: the name of its ggml type.
        rows, columns: for each row or column in transformers' order, its index in the file.
    """

    path: Path
    name: str
    kind: str
    shape: tuple[int, ...]
    offset: int
    rows: Tensor | None = None
    columns: Tensor | None = None

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = _block_sizes(self.kind)
        return math.prod(self.shape[1:]) // block_weights * block_bytes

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


class FloatTensor:
    def __init__(self, info: TensorInfo, transform: Callable[[Tensor], Tensor] | None = None) -> None:
        self._info, self._transform, self.shape = info, transform, info.shape
        self.dtype: Any = _FLOATS[info.kind]

    def __getitem__(self, box: slice | tuple[slice, ...]) -> Tensor:
        rows, *rest = box if isinstance(box, tuple) else (box,)
        start, stop, _ = rows.indices(self.shape[0])
        values = self._info.read(start, stop).view(self.dtype).view(-1, *self.shape[1:])
        if self._info.columns is not None:
            values = values[:, self._info.columns]
        if self._transform is not None:
            values = self._transform(values.float())
        return values[(slice(None), *rest)]


class BlockMatrix(CodedMatrix):
    def __init__(self, info: TensorInfo) -> None:
        self._info, self.name, self.shape = info, info.name, info.shape
        self._order = None if info.columns is None else info.columns.argsort()

    def rows(self, start: int, stop: int) -> Codes:
        _, block_bytes = _block_sizes(self._info.kind)
        codes = READERS[self._info.kind](self._info.read(start, stop).unflatten(1, (-1, block_bytes)))
        return codes if self._order is None else codes.in_order(self._order)


def read_header(path: Path) -> Header:
    """That of all the model's parts. Raises ValueError for an unsupported type."""
    parts = parts_of(path)
    if missing := [part for part in parts if not part.is_file()]:
        raise ValueError(f"its part {missing[0].name} is not beside it")
    headers = list(map(_header_of_part, parts))
    for index, (metadata, _) in enumerate(headers):
        if (metadata.get("split.no", 0), metadata.get("split.count") or 1) != (index, len(parts)):
            raise ValueError(
                "it is one part of a model, and the parts must keep their names, as in X-00001-of-00003.gguf"
            )
    metadata = headers[0].metadata
    tensors = {name: info for header in headers for name, info in header.tensors.items()}
    has_repeats = len(tensors) != sum(len(header.tensors) for header in headers)
    if has_repeats or len(tensors) != metadata.get("split.tensors.count", len(tensors)):
        raise ValueError("its parts do not belong together")
    return Header(metadata, tensors)


def read_vocabulary(path: Path) -> Mapping[str, Any]:
    """The metadata, with its lists of strings."""
    return _parsed(parts_of(path)[0], reads_strings=True).metadata


def _parsed(path: Path, reads_strings: bool) -> Header:
    if not path.stat().st_size:
        raise ValueError(_TRUNCATED)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _read_header(_Cursor(data, reads_strings), path)


def _header_of_part(path: Path) -> Header:
    """Opening a model asks several times, so the result is cached."""
    stat = path.stat()
    return _checked_header(path, stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(64)
def _checked_header(path: Path, size: int, *cache_key: int) -> Header:
    metadata, tensors = _parsed(path, reads_strings=False)
    metadata = {name: value for name, value in metadata.items() if not name.endswith(_FOR_THE_TOKENIZER)}
    if lacking := sorted({info.kind for info in tensors.values()} - {*_FLOATS, *READERS}):
        raise ValueError(
            f"its type {' and '.join(lacking)} is not supported; these are: {', '.join([*_FLOATS, *READERS])}"
        )
    end = 0
    for info in sorted(tensors.values(), key=lambda each: each.offset):  # a file may not claim more than it holds
        if info.offset < end or not math.prod(info.shape) or (info.kind in READERS and len(info.shape) < 2):
            raise ValueError(f"{info.name} is empty, is no matrix, or lies over another tensor")
        end = info.offset + info.shape[0] * info.row_bytes
    if end > size:
        raise ValueError(_TRUNCATED)
    return Header(metadata, tensors)


def _read_header(cursor: _Cursor, path: Path) -> Header:
    if cursor.number("I") != gguf.GGUF_MAGIC:
        raise ValueError("it is not a GGUF file")
    if (version := cursor.number("I")) not in (2, 3):
        kind = "big-endian GGUF files" if version % 2**16 == 0 else f"GGUF files of version {version}"
        raise ValueError(f"{kind} are not supported")
    tensor_count, field_count = cursor.numbers("Q", 2)
    fields = {cursor.string(): cursor.value() for _ in range(field_count)}
    infos = {}
    for _ in range(tensor_count):
        name, sizes = cursor.string(), cursor.numbers("Q", cursor.number("I"))
        kind, offset = gguf.GGMLQuantizationType(cursor.number("I")).name, cursor.number("Q")
        if not sizes or sizes[0] % _block_sizes(kind)[0]:
            raise ValueError(f"the rows of {name} are not whole blocks of {kind}")
        infos[name] = TensorInfo(path, name, kind, tuple(reversed(sizes)), offset)
    if (len(fields), len(infos)) != (field_count, tensor_count):
        raise ValueError("it names a setting or a tensor twice")
    if type(alignment := fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)) is not int or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    start = round_up(cursor.at, alignment)
    return Header(
        {name: value for name, value in fields.items() if value is not None},
        {name: replace(info, offset=start + info.offset) for name, info in infos.items()},
    )


def open_tensor(info: TensorInfo, transform: Callable[[Tensor], Tensor] | None = None) -> FloatTensor | BlockMatrix:
    return FloatTensor(info, transform) if info.is_float else BlockMatrix(info)

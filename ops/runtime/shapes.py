"""Declared shapes and dtypes of an op's tensors, and the errors for arguments that break them.

A declaration reads `dtype[dim, dim]`. The dtype is a torch name (`int64`), `float` for any floating type, a capital
letter for a floating type that several arguments share, or `any` if the op's own check decides. A dim is a number or a
name; dims of one name must be equal. A first dim of `...` stands for any leading dims, which must be equal too.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
"""The floating dtypes that the kernels take."""
LEADING = "..."
_LEADING_RANK = "number of leading dims"


@dataclass(frozen=True)
class TensorType:
    dtype: str
    dims: tuple[str, ...]

    @classmethod
    def parse(cls, declaration: str) -> "TensorType":
        match = re.fullmatch(r"(\w+)\[((?: *\.\.\. *(?:,|(?=\])))?[\w, ]*)\]", declaration)
        if not match or not _is_dtype(match[1]):
            examples = "'float[tokens, hidden]' or 'float[..., hidden]'"
            raise ValueError(f"cannot read the shape {declaration!r}; write it like {examples}")
        return cls(match[1], tuple(re.findall(r"\w+|\.\.\.", match[2])))

    def axis_of(self, dim: str, tensor: Tensor) -> int:
        """Where a dim is in a tensor of this type. For the leading dims, that is the first of them."""
        index = self.dims.index(dim)
        return index + tensor.ndim - len(self.dims) if index and self.dims[0] == LEADING else index


def _is_dtype(name: str) -> bool:
    return name == "any" or _is_floating(name) or isinstance(getattr(torch, name, None), torch.dtype)


def _is_floating(dtype: str) -> bool:
    return dtype == "float" or (len(dtype) == 1 and dtype.isupper())


def bind_dims(types: Mapping[str, TensorType], arguments: Mapping[str, Any]) -> dict[str, int]:
    """Check each argument against its declared type, and return the size of every named dim."""
    # What each dim name and dtype letter stands for, with the argument that first had it.
    sizes: dict[str, tuple[int, str]] = {}
    dtypes: dict[str, tuple[torch.dtype, str]] = {}
    for name, declared in types.items():
        tensor = arguments[name]
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, but is {type(tensor).__name__}")
        _check_dtype(name, tensor, declared.dtype, dtypes)
        dims = declared.dims
        if dims[:1] == (LEADING,) and (count := tensor.ndim - len(dims) + 1) >= 0:
            rank, source = sizes.setdefault(_LEADING_RANK, (count, name))
            if count != rank:
                raise ValueError(f"{_wrong_shape(name, declared, tensor)}; {source} has {rank} leading dims")
            dims = (*(f"leading dim {index}" for index in range(count)), *dims[1:])
        if tensor.ndim != len(dims):
            raise ValueError(_wrong_shape(name, declared, tensor))
        for dim, size in zip(dims, tensor.shape, strict=True):
            expected, source = (int(dim), "") if dim.isdigit() else sizes.setdefault(dim, (size, name))
            if guard_or_false(size != expected):  # a compiler may be holding the size open
                wrong = _wrong_shape(name, declared, tensor)
                raise ValueError(f"{wrong}; {dim} is {expected} in {source}" if source else wrong)
    devices = {name: str(arguments[name].device) for name in types}
    if len(set(devices.values())) > 1:
        raise ValueError(f"tensors must share one device, but are on {devices}")
    return {dim: size for dim, (size, _) in sizes.items()}


def _wrong_shape(name: str, declared: TensorType, tensor: Tensor) -> str:
    return f"{name} must have shape [{', '.join(declared.dims)}], but has {list(tensor.shape)}"


def _check_dtype(name: str, tensor: Tensor, declared: str, shared: dict[str, tuple[torch.dtype, str]]) -> None:
    if declared == "any":
        return
    if not _is_floating(declared):
        if tensor.dtype != getattr(torch, declared):
            raise TypeError(f"{name} must have dtype torch.{declared}, but has {tensor.dtype}")
    elif not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating dtype, but has {tensor.dtype}")
    elif declared != "float":
        expected, source = shared.setdefault(declared, (tensor.dtype, name))
        if tensor.dtype != expected:
            raise TypeError(f"{name} must have the dtype of {source}, {expected}, but has {tensor.dtype}")


def check_range(name: str, values: Tensor, low: int, end: int) -> None:
    """Refuse indices outside [low, end). Only on the CPU, where reading them stalls nothing."""
    if values.is_cpu and (outside := values[(values < low) | (values >= end)]).numel():
        raise IndexError(f"{name} holds {int(outside[0])}, but must be at least {low} and below {end}")

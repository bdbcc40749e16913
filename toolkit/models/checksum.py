"""Checksums of weights, since `weight.data += x` leaves no other trace. A model's take about one decode step."""

from collections.abc import Hashable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from graphswitch.eager import cpu
from graphswitch.graphs.identity import placement
from graphswitch.ops.runtime.trees import tensors_in

_ROW, _ROWS_AT_ONCE = 4096, 4096


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """One for each tensor. They must be on one device."""
    if not tensors or tensors[0].is_cpu:
        return cpu.checksums(list(tensors))
    sums: list[int] = torch.stack(list(map(device_checksum, tensors))).tolist()
    return sums


def matrix_checksums(weights: object) -> dict[Hashable, int]:
    """Of every matrix and stack in a tree of weights, by its placement."""
    matrices = {placement(tensor): tensor for tensor in tensors_in(weights) if tensor.ndim > 1}
    return dict(zip(matrices, checksums(list(matrices.values())), strict=True))


def device_checksum(tensor: Tensor) -> Tensor:
    """The sum, modulo 2^64, of each 16 bits times an odd key for their column and another for their row."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    words = memory.view(torch.int16) if memory.itemsize > 1 else memory
    column_keys, row_keys, (factor, *_) = _keys(tensor.device)
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for part in words.split(_ROW * _ROWS_AT_ONCE):
        rows = (functional.pad(part, (0, -len(part) % _ROW)).view(-1, _ROW) * column_keys).sum(1)
        total = total * factor + (rows * row_keys[: len(rows)]).sum()
    return total


@cache
def _keys(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    drawn = torch.randint(-(2**63), 2**63 - 1, (_ROW + _ROWS_AT_ONCE + 1,), generator=torch.Generator(), device="cpu")
    columns, rows, factor = (drawn | 1).to(device).split([_ROW, _ROWS_AT_ONCE, 1])
    return columns, rows, factor

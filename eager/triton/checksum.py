"""The checksums of any number of tensors, in one launch that reads each byte once.

A checksum is the sum, modulo 2^64, of each 16 bits times an odd key for their column and another for their row.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import ceil_div

from .tiles import find_row, program_id

_COLUMNS, _ROWS = 2048, 32  # of a program's 16-bit words


@triton.jit
def _key(index: tl.tensor) -> tl.tensor:
    """SplitMix64's output, made odd."""
    z = (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31 | 1


@Launchable
@triton.jit(do_not_specialize=["addresses", "sizes", "starts", "tensors"])
def _sum_words(
    sums: tl.tensor, addresses: tl.tensor, sizes: tl.tensor, starts: tl.tensor, tensors: tl.tensor,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`starts` has each tensor's first program. Whole numbers may be added in any order, so the sums repeat."""
    tensor = find_row(program_id(0), starts, tensors, 1, None)
    first_row = (program_id(0) - tl.load(starts + tensor)) * ROWS
    address = tl.load(addresses + tensor) + first_row * (2 * COLUMNS)
    size = tl.load(sizes + tensor) - first_row * (2 * COLUMNS)
    column, acc = tl.arange(0, COLUMNS), tl.zeros((COLUMNS,), tl.uint64)
    if (size >= 2 * COLUMNS * ROWS) & (address % 16 == 0):
        words = tl.multiple_of(address.to(tl.pointer_type(tl.uint16)), 16)
        for row in tl.range(ROWS, loop_unroll_factor=4):
            acc += tl.load(words + row * COLUMNS + column).to(tl.uint64) * _key(COLUMNS + first_row + row)
    else:
        for row in range(tl.minimum(tl.cdiv(size, 2 * COLUMNS), ROWS).to(tl.int32)):
            at = 2 * (row * COLUMNS + column)
            pairs = address.to(tl.pointer_type(tl.uint8)) + at
            word = tl.load(pairs, at < size, 0).to(tl.uint64) | tl.load(pairs + 1, at + 1 < size, 0).to(tl.uint64) << 8
            acc += word * _key(COLUMNS + first_row + row)
    tl.atomic_add(sums + tensor, tl.sum(acc * _key(column)).to(tl.int64), sem="relaxed")


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Of the memory from each tensor's first element to its last. They must be on one device."""
    sizes = list(map(_extent, tensors))
    *starts, programs = accumulate((ceil_div(size, 2 * _COLUMNS * _ROWS) for size in sizes), initial=0)
    rows = [0] * len(tensors), [tensor.data_ptr() for tensor in tensors], sizes, starts
    table = torch.tensor(rows, dtype=torch.int64, device=tensors[0].device)
    if programs:
        with torch.cuda.device(table.device.index):
            _sum_words[(programs,)](*table, len(tensors), _COLUMNS, _ROWS, num_warps=4)
    sums: list[int] = table[0].tolist()
    return sums


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize

"""Pieces that the kernels share."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def program(axis: tl.constexpr) -> tl.tensor:
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def run_of(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The numbers in the index-th run of SIZE."""
    return index * SIZE + tl.arange(0, SIZE).to(tl.int64)


@triton.jit
def widened(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def capped(y: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(y / cap). Near zero the quotient would cancel, and the series does not."""
    y = tl.div_rn(y, cap)
    square = y * y
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, y * series, 1.0 - tl.div_rn(2.0, tl.exp(2.0 * y) + 1.0)) * cap


@triton.jit
def byte_codes(x: tl.tensor) -> tl.tuple:
    """Each row as whole numbers from -127 to 127, and its scale [rows, 1]. That is not finite if the row is not."""
    largest = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1, keep_dims=True)
    scale = tl.div_rn(tl.maximum(largest, 1e-30), 127.0)
    return (tl.div_rn(x, scale) + 12582912.0) - 12582912.0, scale  # 1.5 * 2^23, past which floats are whole


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """On tensor cores. Triton's default would cut float32 to 10 bits; three products keep nearly all 23."""
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def row_of(index: tl.tensor, starts: tl.tensor, rows: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The row that a token is in or, given TILE, a tile. Row r's tiles begin at start * GROUP // TILE + r."""
    row = tl.zeros((), tl.int64)
    for run in range(tl.cdiv(rows, 128)):
        later = run_of(run, 128) + 1
        first = tl.load(starts + later, later < rows, 0)
        if TILE is not None:
            first = first * GROUP // TILE + later
        row += tl.sum(((later < rows) & (first <= index)).to(tl.int64))
    return row


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def cdiv(size: int, step: int) -> int:
    """Triton's own takes microseconds on the host, and so does its `next_power_of_2`."""
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 0


def warps_for(elements: int) -> int:
    """For a tile that is only streamed: about eight elements a thread, which is one 16-byte load."""
    return min(max(elements // 256, 1), 16)

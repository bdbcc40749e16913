"""The loads, index arithmetic and small formulas that the kernels share."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def program_id(axis: tl.constexpr) -> tl.tensor:
    """In 64 bits, so that the offsets made from it cannot overflow."""
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def tile_range(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The SIZE offsets from index * SIZE on."""
    return index * SIZE + tl.arange(0, SIZE).to(tl.int64)


@triton.jit
def load_f32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def softcap(y: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(y / cap). Near zero the quotient would cancel, and the series does not."""
    y = tl.div_rn(y, cap)
    square = y * y
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, y * series, 1.0 - tl.div_rn(2.0, tl.exp(2.0 * y) + 1.0)) * cap


@triton.jit
def quantise_rows(x: tl.tensor) -> tl.tuple:
    """Each row as whole numbers from -127 to 127, and its scale [rows, 1], which is not finite if the row is not."""
    largest = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1, keep_dims=True)
    scale = tl.div_rn(tl.maximum(largest, 1e-30), 127.0)
    return (tl.div_rn(x, scale) + 12582912.0) - 12582912.0, scale  # 1.5 * 2^23, past which floats are whole


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """On tensor cores. Triton's default would cut float32 to 10 bits; three matmuls keep nearly all 23."""
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def find_row(
    index: tl.tensor, starts: tl.tensor, rows: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The row that has the token `index` or, given TILE, the tile `index`. `starts` are cumulative lengths.

    A token has GROUP entries and a tile has TILE. Row r's tiles begin at starts[r] * GROUP // TILE + r.
    """
    row = tl.zeros((), tl.int64)
    for step in range(tl.cdiv(rows, 128)):
        later = tile_range(step, 128) + 1
        first = tl.load(starts + later, later < rows, 0)
        if TILE is not None:
            first = first * GROUP // TILE + later
        row += tl.sum(((later < rows) & (first <= index)).to(tl.int64))
    return row


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def warps_for(elements: int) -> int:
    """For a tile that is only streamed: about eight elements a thread, which is one 16-byte load."""
    return min(max(elements // 256, 1), 16)

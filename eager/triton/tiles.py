"""Pieces that the kernels share."""

import triton
import triton.language as tl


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
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """On tensor cores. Triton's default would cut float32 to 10 bits; three products keep nearly all 23."""
    return tl.dot(a, b, total, input_precision="tf32x3")


def warps_for(elements: int) -> int:
    """For a tile that is only streamed: about eight elements a thread, which is one 16-byte load."""
    return min(max(elements // 256, 1), 16)

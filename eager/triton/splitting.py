"""Split-K: shares out a matmul of few tokens, so that it fills a GPU.

The sum is cut into parts by the weights' shape alone, and the parts are added in order. With few tokens each part has a
program of its own; with many, one program takes them in turn. So a token's bits are the same either way.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import ceil_div

from .tiles import program_id, tile_range, warps_for

FEW_TOKENS = 64
PROGRAMS = 128  # about one for each SM
_BLOCK = 256


class Split(NamedTuple):
    """How the outputs and the sum are cut, for weights that lie side by side."""

    first_tiles: tuple[int, ...]  # of each weight, and then the total
    first_outputs: tuple[int, ...]  # likewise
    parts: int  # of the sum
    steps: int  # in each part

    @classmethod
    @lru_cache(1024)
    def of(cls, widths: tuple[int, ...], columns: int, steps: int, programs: int = PROGRAMS) -> "Split":
        tiles = tuple(accumulate((ceil_div(width, columns) for width in widths), initial=0))
        wanted_parts = ceil_div(programs, max(tiles[-1], 1))
        part_steps = max(steps // wanted_parts, 1)
        first_outputs = tuple(accumulate(widths, initial=0))
        return cls(tiles, first_outputs, parts=max(ceil_div(steps, part_steps), 1), steps=part_steps)

    def run(self, out: Tensor, tile_tokens: int, launch: Callable[[tuple[int, int], Tensor, int], None]) -> None:
        """`launch` takes the grid, where to write [parts, tokens, outputs], and how many parts a program takes."""
        programs = ceil_div(out.shape[0], tile_tokens) * self.first_tiles[-1]
        if not programs:
            return
        if self.parts == 1 or out.shape[0] > FEW_TOKENS:
            return launch((programs, 1), out, self.parts)
        parts = out.new_empty(self.parts, *out.shape, dtype=torch.float32)
        launch((programs, self.parts), parts, 1)
        _add_parts[(ceil_div(out.numel(), _BLOCK),)](
            out, parts, out.numel(), self.parts, _BLOCK, num_warps=warps_for(4 * _BLOCK)
        )


@Launchable
@triton.jit(do_not_specialize=["size"])
def _add_parts(out: tl.tensor, parts: tl.tensor, size: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    place, acc = tile_range(program_id(0), BLOCK), tl.zeros((BLOCK,), tl.float32)
    for part in tl.range(PARTS, loop_unroll_factor=8):
        acc += tl.load(parts + place + size.to(tl.int64) * part, place < size, 0.0)
    tl.store(out + place, acc, place < size)

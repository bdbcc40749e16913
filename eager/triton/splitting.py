"""Shares out a product of few tokens, so that it fills a GPU.

Its sum is cut into parts by the weights' shape alone, and the parts are added in order. With few tokens each part has a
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

from .tiles import cdiv, program, run_of, warps_for

FEW_TOKENS = 64
PROGRAMS = 128  # about one for each SM
_RUN = 256


class Split(NamedTuple):
    """Of weights that lie side by side. The first two fields have an entry for each, and one for the end."""

    first_tiles: tuple[int, ...]
    first_outputs: tuple[int, ...]
    parts: int
    steps: int  # in each part

    @classmethod
    @lru_cache(1024)
    def of(cls, widths: tuple[int, ...], columns: int, steps: int, programs: int = PROGRAMS) -> "Split":
        tiles = tuple(accumulate((cdiv(width, columns) for width in widths), initial=0))
        each = max(steps // cdiv(programs, max(tiles[-1], 1)), 1)
        return cls(tiles, tuple(accumulate(widths, initial=0)), max(cdiv(steps, each), 1), each)

    def run(self, out: Tensor, tile_tokens: int, launch: Callable[[tuple[int, int], Tensor, int], None]) -> None:
        """`launch` takes the grid, where to write [parts, tokens, outputs], and how many parts a program takes."""
        programs = cdiv(out.shape[0], tile_tokens) * self.first_tiles[-1]
        if not programs:
            return
        if self.parts == 1 or out.shape[0] > FEW_TOKENS:
            return launch((programs, 1), out, self.parts)
        launch((programs, self.parts), parts := out.new_empty(self.parts, *out.shape, dtype=torch.float32), 1)
        _add_parts[(cdiv(out.numel(), _RUN),)](out, parts, out.numel(), self.parts, _RUN, num_warps=warps_for(4 * _RUN))


@triton.jit(do_not_specialize=["size"])
def _add_parts(out: tl.tensor, parts: tl.tensor, size: tl.tensor, PARTS: tl.constexpr, RUN: tl.constexpr) -> None:
    place, total = run_of(program(0), RUN), tl.zeros((RUN,), tl.float32)
    for part in tl.range(PARTS, loop_unroll_factor=8):
        total += tl.load(parts + place + size.to(tl.int64) * part, place < size, 0.0)
    tl.store(out + place, total, place < size)

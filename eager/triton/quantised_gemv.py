"""Quantised matmuls of a few tokens, one token at a time. Each dp4a instruction takes four codes as they are stored."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.quantised import GROUP, Quantised
from graphswitch.ops.runtime.integers import ceil_div

from .quantised_input import add_piece
from .quantised_layout import pieces_of, quad_at
from .splitting import Split
from .tiles import load_f32, program_id, tile_range

_MAX_TOKENS = 8  # at 16, the tiles are as fast
_UNROLLED = 8  # groups


@triton.jit
def _quad_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Adds the four products of signed bytes."""
    return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, acc], tl.int32, True, 1)


@triton.jit
def _multiply_quads(
    x_quads: tl.tensor, x_factors: tl.tensor, output: tl.tensor, mask: tl.tensor, first: tl.tensor, codes: tl.tensor,
    scales: tl.tensor, steps: tl.tensor, BITS: tl.constexpr, SPAN: tl.constexpr, STEPS: tl.constexpr,
    GROUPS: tl.constexpr, UNROLLED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum over STEPS groups, from the `first`."""
    QUADS: tl.constexpr = 8 // pieces_of(BITS)
    acc = tl.zeros(output.shape, tl.float32)
    for index in tl.range(STEPS, loop_unroll_factor=UNROLLED):
        group = first + index
        is_valid = mask & (group < GROUPS)
        for piece in tl.static_range(pieces_of(BITS)):
            sums = tl.zeros(output.shape, tl.int32)
            for quad in tl.static_range(piece * QUADS, (piece + 1) * QUADS):
                word = quad_at(codes, None, output, group, quad, is_valid, GROUPS, BITS, SPAN)
                sums = _quad_dot(word, tl.load(x_quads + group * 8 + quad, group < GROUPS, 0), sums)
            acc = add_piece(
                acc, sums, x_factors, group < GROUPS, scales, steps, None, output, group, is_valid,
                piece, GROUPS, BITS, SPAN,
            )  # fmt: skip
    return acc


@Launchable
@triton.jit(do_not_specialize=["tokens"])
def _by_quads(
    out: tl.tensor, tokens: tl.tensor, x_codes: tl.tuple, x_factors: tl.tuple,
    codes: tl.tuple, scales: tl.tuple, steps: tl.tuple, levels: tl.tuple, biases: tl.tuple,
    BITS: tl.constexpr, SPANS: tl.constexpr, TILES: tl.constexpr, STARTS: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, STEPS: tl.constexpr, COLUMNS: tl.constexpr, UNROLLED: tl.constexpr,
) -> None:  # fmt: skip
    """Tokens vary fastest, so programs that run together share weights in L2."""
    token, tile, part = program_id(0) % tokens, program_id(0) // tokens, program_id(1)
    for i in tl.static_range(len(codes)):
        if (tile >= TILES[i]) & (tile < TILES[i + 1]):
            column = tile_range(tile - TILES[i], COLUMNS)
            mask = column < STARTS[i + 1] - STARTS[i]
            partial = _multiply_quads(
                x_codes[i].to(tl.pointer_type(tl.int32)) + token * GROUPS * 8, x_factors[i] + token * GROUPS * 4,
                column, mask, part * STEPS, codes[i], scales[i], steps[i], BITS[i], SPANS[i], STEPS, GROUPS, UNROLLED,
            )  # fmt: skip
            if biases[i] is not None:
                partial += load_f32(biases[i] + column, mask & (part == 0))
            tl.store(out + (part * tokens + token) * WIDTH + STARTS[i] + column, partial, mask)


def suits(x: Tensor, weights: Sequence[Quantised]) -> bool:
    """Levels are looked up code by code, which is worth doing only once for all the tokens."""
    return 0 < len(x) <= _MAX_TOKENS and all(w.levels is None for w in weights)


def gemv(out: Tensor, inputs: int, operands: Sequence[object], split: Split, columns: int) -> None:
    def launch(grid: tuple[int, int], into: Tensor, _: int) -> None:
        _by_quads[grid](
            into, len(out), *operands, split.first_tiles, split.first_outputs,
            out.shape[1], ceil_div(inputs, GROUP), split.steps, columns, _UNROLLED, num_warps=2,
            maxnreg=128,  # left to itself, the assembler takes fewer registers, and keeps few loads in flight
        )  # fmt: skip

    split.run(out, 1, launch)

"""Quantised matmuls of a few tokens, one token at a time. Each dp4a instruction takes four codes as they are stored.

The groups' sums are exact, and are added as the tiles add them. So a token's bits are the same in either kernel.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops.quantised import GROUP, Quantised
from graphswitch.ops.runtime.integers import ceil_div

from .quantised_layout import factor_at, quantised_arguments
from .splitting import Split
from .tiles import load_f32, program_id, quantise_rows, tile_range

_MAX_TOKENS = 8  # at 16, the tiles are as fast
_GROUPS_PER_PROGRAM = 8  # of `_round_groups`
_UNROLLED = 8  # groups


@triton.jit
def _round_groups(
    quads: tl.tensor, factors: tl.tensor, x: tl.tensor, strides: tl.tuple, INPUTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A token's codes [groups, 32], and for each group its scale and the sum of its codes [2, groups]."""
    GROUPS: tl.constexpr = (INPUTS + 31) // 32
    token, group = program_id(0), tile_range(program_id(1), BLOCK)[:, None]
    k = group * 32 + tile_range(0, 32)[None, :]
    x_codes, x_scale = quantise_rows(load_f32(x + token * strides[0] + k * strides[1], k < INPUTS))
    tl.store(quads + token * GROUPS * 32 + k, x_codes.to(tl.int8), group < GROUPS)
    tl.store(factors + 2 * token * GROUPS + group, x_scale, group < GROUPS)
    tl.store(factors + (2 * token + 1) * GROUPS + group, tl.sum(x_codes, 1, keep_dims=True), group < GROUPS)


@triton.jit
def _quad_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Adds the four products of signed bytes."""
    return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, acc], tl.int32, True, 1)


@triton.jit
def _quad_at(words: tl.tensor, mask: tl.tensor, QUAD: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Four codes, one in each byte."""
    if BITS == 8:
        code = tl.load(words + QUAD * 16, mask, 0)
    else:
        code = tl.load(words + QUAD % 4 * 16, mask, 0) >> (QUAD // 4 * 4) & 0x0F0F0F0F
        if BITS > 4:
            top = tl.load(words + (4 + QUAD * (BITS - 4) // 8) * 16, mask, 0)
            code |= (top >> (QUAD * (BITS - 4) % 8) & ((2 ** (BITS - 4) - 1) * 0x01010101)) << 4
    return code


@triton.jit
def _multiply_quads(
    quads: tl.tensor, factors: tl.tensor, output: tl.tensor, mask: tl.tensor, first: tl.tensor, codes: tl.tensor,
    scales: tl.tensor, steps: tl.tensor, BITS: tl.constexpr, SPAN: tl.constexpr, STEPS: tl.constexpr,
    GROUPS: tl.constexpr, UNROLLED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum over STEPS groups, from the `first`. A span of 0 means the symmetric form."""
    IS_CENTRED: tl.constexpr = SPAN == 0 or BITS > 5
    acc = tl.zeros(output.shape, tl.float32)
    for index in tl.range(STEPS, loop_unroll_factor=UNROLLED):
        group = first + index
        place, is_valid = output // 16 * GROUPS + group, mask & (group < GROUPS)
        words = codes.to(tl.pointer_type(tl.int32)) + place * (BITS * 16) + output % 16
        x_scale = tl.load(factors + group, group < GROUPS, 0.0)
        for half in tl.static_range(2 if BITS == 6 else 1):  # six bits have a factor for each half of a group
            sums = tl.zeros(output.shape, tl.int32)
            for quad in tl.static_range(4 * half, 4 * half + (4 if BITS == 6 else 8)):
                code = _quad_at(words, is_valid, quad, BITS)
                if IS_CENTRED:  # at the top of its byte, a code less half of its range is the code with one bit flipped
                    code = (code << (8 - BITS)) ^ -0x7F7F7F80
                sums = _quad_dot(code, tl.load(quads + group * 8 + quad, group < GROUPS, 0), sums)
            if SPAN == 0:
                factor = load_f32(scales + place * 16 + output % 16, is_valid)
            else:
                factor = factor_at(scales, steps, output, group, half, is_valid, GROUPS, SPAN)
            acc = tl.fma((sums >> (IS_CENTRED * (8 - BITS))).to(tl.float32), x_scale * factor, acc)
        if SPAN != 0 and BITS != 6:
            offsets = factor_at(scales, steps, output, group, 1, is_valid, GROUPS, SPAN)
            acc = tl.fma(-x_scale * tl.load(factors + GROUPS + group, group < GROUPS, 0.0), offsets, acc)
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _by_quads(
    out: tl.tensor, quads: tl.tensor, factors: tl.tensor, tokens: tl.tensor,
    codes: tl.tuple, scales: tl.tuple, steps: tl.tuple, levels: tl.tuple, orders: tl.tuple, biases: tl.tuple,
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
                quads.to(tl.pointer_type(tl.int32)) + token * GROUPS * 8, factors + 2 * token * GROUPS, column, mask,
                part * STEPS, codes[i], scales[i], steps[i], BITS[i], SPANS[i], STEPS, GROUPS, UNROLLED,
            )  # fmt: skip
            if biases[i] is not None:
                partial += load_f32(biases[i] + column, mask & (part == 0))
            tl.store(out + (part * tokens + token) * WIDTH + STARTS[i] + column, partial, mask)


def suits(x: Tensor, weights: Sequence[Quantised]) -> bool:
    is_plain = all(w.codes.data_ptr() % 4 == 0 and w.order is None for w in weights)
    is_plain &= all(w.codes.shape[2] >= 4 and w.levels is None for w in weights)
    return 0 < len(x) <= _MAX_TOKENS and is_plain


def gemv(out: Tensor, x: Tensor, weights: Sequence[Quantised], split: Split, columns: int) -> None:
    (tokens, inputs), groups = x.shape, ceil_div(x.shape[1], GROUP)
    quads = x.new_empty(tokens, groups, GROUP, dtype=torch.int8)
    factors = x.new_empty(tokens, 2, groups, dtype=torch.float32)
    _round_groups[tokens, ceil_div(groups, _GROUPS_PER_PROGRAM)](
        quads, factors, x, x.stride(), inputs, _GROUPS_PER_PROGRAM, num_warps=2
    )

    def launch(grid: tuple[int, int], into: Tensor, _: int) -> None:
        _by_quads[grid](
            into, quads, factors, tokens, *quantised_arguments(weights), split.first_tiles, split.first_outputs,
            out.shape[1], groups, split.steps, columns, _UNROLLED, num_warps=2,
            maxnreg=128,  # left to itself, the assembler takes fewer registers, and keeps few loads in flight
        )  # fmt: skip

    split.run(out, 1, launch)

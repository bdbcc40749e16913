"""Quantised products of a few tokens, one token at a time. They take four codes in each instruction, as they lie.

The groups' sums are exact, and are added as the tiles add them. So a token's bits are the same in either kernel.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops.quantised import GROUP, Quantised

from .quantised_layout import coded_parts, factor_at
from .splitting import Split
from .tiles import byte_codes, cdiv, program, run_of, widened

_MAX_TOKENS = 8  # at 16, the tiles are as fast
_ROUNDED, _UNROLLED = 8, 8  # groups at a time


@triton.jit
def _round_groups(
    quads: tl.tensor, factors: tl.tensor, x: tl.tensor, strides: tl.tuple, INPUTS: tl.constexpr, RUN: tl.constexpr
) -> None:
    """A token's codes [groups, 32], and for each group its scale and the sum of its codes [2, groups]."""
    GROUPS: tl.constexpr = (INPUTS + 31) // 32
    token, group = program(0), run_of(program(1), RUN)[:, None]
    k = group * 32 + run_of(0, 32)[None, :]
    rounded, unit = byte_codes(widened(x + token * strides[0] + k * strides[1], k < INPUTS))
    tl.store(quads + token * GROUPS * 32 + k, rounded.to(tl.int8), group < GROUPS)
    tl.store(factors + 2 * token * GROUPS + group, unit, group < GROUPS)
    tl.store(factors + (2 * token + 1) * GROUPS + group, tl.sum(rounded, 1, keep_dims=True), group < GROUPS)


@triton.jit
def _quad_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Adds the four products of signed bytes."""
    return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)


@triton.jit
def _quad_at(words: tl.tensor, inside: tl.tensor, QUAD: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Four codes, one in each byte."""
    if BITS == 8:
        code = tl.load(words + QUAD * 16, inside, 0)
    else:
        code = tl.load(words + QUAD % 4 * 16, inside, 0) >> (QUAD // 4 * 4) & 0x0F0F0F0F
        if BITS > 4:
            top = tl.load(words + (4 + QUAD * (BITS - 4) // 8) * 16, inside, 0)
            code |= (top >> (QUAD * (BITS - 4) % 8) & ((2 ** (BITS - 4) - 1) * 0x01010101)) << 4
    return code


@triton.jit
def _multiply_quads(
    quads: tl.tensor, factors: tl.tensor, output: tl.tensor, inside: tl.tensor, first: tl.tensor, codes: tl.tensor,
    scales: tl.tensor, steps: tl.tensor, BITS: tl.constexpr, SPAN: tl.constexpr, STEPS: tl.constexpr,
    GROUPS: tl.constexpr, UNROLLED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum over so many groups, from the `first`. A span of 0 means the symmetric form."""
    IS_CENTRED: tl.constexpr = SPAN == 0 or BITS > 5
    total = tl.zeros(output.shape, tl.float32)
    for index in tl.range(STEPS, loop_unroll_factor=UNROLLED):
        group = first + index
        place, is_held = output // 16 * GROUPS + group, inside & (group < GROUPS)
        words = codes.to(tl.pointer_type(tl.int32)) + place * (BITS * 16) + output % 16
        unit = tl.load(factors + group, group < GROUPS, 0.0)
        for half in tl.static_range(1 + (BITS == 6)):  # six bits have a factor for each half of a group
            sums = tl.zeros(output.shape, tl.int32)
            for quad in tl.static_range(4 * half, 4 * half + (4 if BITS == 6 else 8)):
                code = _quad_at(words, is_held, quad, BITS)
                if IS_CENTRED:  # at the top of its byte, a code less half of its range is the code with one bit flipped
                    code = (code << (8 - BITS)) ^ -0x7F7F7F80
                sums = _quad_dot(code, tl.load(quads + group * 8 + quad, group < GROUPS, 0), sums)
            if SPAN == 0:
                factor = widened(scales + place * 16 + output % 16, is_held)
            else:
                factor = factor_at(scales, steps, output, group, half, is_held, GROUPS, SPAN)
            total = tl.fma((sums >> (IS_CENTRED * (8 - BITS))).to(tl.float32), unit * factor, total)
        if SPAN != 0 and BITS != 6:
            lows = factor_at(scales, steps, output, group, 1, is_held, GROUPS, SPAN)
            total = tl.fma(-unit * tl.load(factors + GROUPS + group, group < GROUPS, 0.0), lows, total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _by_quads(
    out: tl.tensor, quads: tl.tensor, factors: tl.tensor, tokens: tl.tensor,
    codes: tl.tuple, scales: tl.tuple, steps: tl.tuple, orders: tl.tuple, biases: tl.tuple,
    BITS: tl.constexpr, SPANS: tl.constexpr, TILES: tl.constexpr, STARTS: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, STEPS: tl.constexpr, COLUMNS: tl.constexpr, UNROLLED: tl.constexpr,
) -> None:  # fmt: skip
    """Tokens vary fastest, so those that run together share weights in L2."""
    token, tile, part = program(0) % tokens, program(0) // tokens, program(1)
    for i in tl.static_range(len(codes)):
        if (tile >= TILES[i]) & (tile < TILES[i + 1]):
            column = run_of(tile - TILES[i], COLUMNS)
            inside = column < STARTS[i + 1] - STARTS[i]
            share = _multiply_quads(
                quads.to(tl.pointer_type(tl.int32)) + token * GROUPS * 8, factors + 2 * token * GROUPS, column, inside,
                part * STEPS, codes[i], scales[i], steps[i], BITS[i], SPANS[i], STEPS, GROUPS, UNROLLED,
            )  # fmt: skip
            if biases[i] is not None:
                share += widened(biases[i] + column, inside & (part == 0))
            tl.store(out + (part * tokens + token) * WIDTH + STARTS[i] + column, share, inside)


def suits(x: Tensor, weights: Sequence[Quantised]) -> bool:
    is_plain = all(w.codes.data_ptr() % 4 == 0 and w.order is None for w in weights)
    return 0 < len(x) <= _MAX_TOKENS and is_plain


def product(out: Tensor, x: Tensor, weights: Sequence[Quantised], split: Split, columns: int) -> None:
    (tokens, inputs), groups = x.shape, cdiv(x.shape[1], GROUP)
    quads = x.new_empty(tokens, groups, GROUP, dtype=torch.int8)
    factors = x.new_empty(tokens, 2, groups, dtype=torch.float32)
    _round_groups[tokens, cdiv(groups, _ROUNDED)](quads, factors, x, x.stride(), inputs, _ROUNDED, num_warps=2)

    def launch(grid: tuple[int, int], into: Tensor, _: int) -> None:
        _by_quads[grid](
            into, quads, factors, tokens, *zip(*map(coded_parts, weights), strict=True), *split[:2], out.shape[1],
            groups, split.steps, columns, _UNROLLED, num_warps=2,
            maxnreg=128,  # left to itself, the assembler takes fewer registers, and keeps few loads in flight
        )  # fmt: skip

    split.run(out, 1, launch)

"""Our own product for the few tokens of a decode step, and cuBLAS for more.

Ours takes several weights in one launch, and rounds as it stores. Under `invariant=True` it takes every call, with one
tile, so that a token's bits do not depend on the other tokens.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops import Dense
from graphswitch.ops.runtime.scope import is_invariant

from .splitting import FEW_TOKENS, Split
from .tiles import cdiv, dot, next_power_of_2, program, run_of, widened

_MIN_TOKENS = 16  # the rows of a product on tensor cores
_TILE_BYTES = 8192  # of weights; with a few in flight on each SM, the memory is kept busy


@triton.jit
def tile_of(
    matrix: tl.tensor, strides: tl.tuple, column: tl.tensor, k: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """[inputs, outputs]"""
    return tl.load(
        matrix + column * strides[0] + k[:, None] * strides[1], (column < OUTPUTS) & (k[:, None] < INPUTS), 0.0
    )


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, matrices: tl.tuple, strides: tl.tuple, biases: tl.tuple,
    tokens: tl.tensor, TILES: tl.constexpr, STARTS: tl.constexpr, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    PARTS: tl.constexpr, STEPS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles of tokens vary fastest, so those that run together share weights in L2."""
    token, tile = run_of(program(0) % tl.cdiv(tokens, TOKENS), TOKENS)[:, None], program(0) // tl.cdiv(tokens, TOKENS)
    for i in tl.static_range(len(matrices)):
        if (tile >= TILES[i]) & (tile < TILES[i + 1]):
            column, total = run_of(tile - TILES[i], COLUMNS)[None, :], tl.zeros((TOKENS, COLUMNS), tl.float32)
            inside = column < STARTS[i + 1] - STARTS[i]
            for turn in range(PARTS):
                part, share = program(1) + turn, tl.zeros((TOKENS, COLUMNS), tl.float32)
                for step in range(STEPS):
                    k = run_of(part * STEPS + step, DEPTH)
                    left = x + token * x_strides[0] + k[None, :] * x_strides[1]
                    right = tile_of(matrices[i], strides[i], column, k, STARTS[i + 1] - STARTS[i], INPUTS)
                    share = dot(tl.load(left, (token < tokens) & (k[None, :] < INPUTS), 0.0), right, share)
                if biases[i] is not None:
                    share += widened(biases[i] + column, inside & (part == 0))
                total = tl.fma(share, 1.0, total)  # Triton would fold a plain sum into the product, and round otherwise
            tl.store(out + (program(1) * tokens + token) * WIDTH + STARTS[i] + column, total, (token < tokens) & inside)


def linear(x: Tensor, weights: Sequence[Dense], float32: bool) -> Tensor:
    widths, (way, _) = [weight.matrix.shape[0] for weight in weights], variant(x)
    out = x.new_empty(x.shape[0], sum(widths), dtype=torch.float32 if float32 or way == "widened" else x.dtype)
    if way == "own":
        own_product(out, x, weights, tile_tokens(x))
        return out
    for part, (matrix, bias) in zip(out.split(widths, 1), weights, strict=True):
        if part.numel():
            _cublas(part, x, matrix, bias)
    return out if float32 else out.to(x.dtype)


def variant(x: Tensor, *_: object) -> tuple[str, object]:
    """Unless torch's settings forbid it, cuBLAS may round partial sums to its output's dtype; so that is widened."""
    if is_invariant() or (x.itemsize == 2 and x.shape[0] <= FEW_TOKENS):
        return "own", (tile_tokens(x), x.shape[0] <= FEW_TOKENS)
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(x.dtype)
    rounds_early = name and getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction")
    return "widened" if rounds_early else "direct", None


def _cublas(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    if out.dtype != x.dtype:
        torch.mm(x, matrix.T, out_dtype=out.dtype, out=out)
        if bias is not None:
            out += bias
    elif bias is None:
        torch.mm(x, matrix.T, out=out)
    else:
        torch.addmm(bias, x, matrix.T, out=out)


def tile_tokens(x: Tensor) -> int:
    return _MIN_TOKENS if x.shape[0] <= _MIN_TOKENS and not is_invariant() else FEW_TOKENS


def tile_for(x: Tensor, outputs: int, tokens: int) -> tuple[int, int, int]:
    """Tokens, outputs and inputs. It is as wide as still leaves a program for each SM."""
    if tokens == FEW_TOKENS:
        return tokens, 64 if outputs >= 8192 else 32, 128 // x.itemsize
    columns = 64 if outputs >= 16_384 else 32 if outputs >= 4096 else 16
    return tokens, columns, min(_TILE_BYTES // x.itemsize // columns, max(next_power_of_2(x.shape[1]), 16))


def parts_of(weights: Sequence[Dense]) -> tuple[tuple[object, ...], ...]:
    """The matrices, their strides and the biases."""
    return tuple(zip(*((w, w.stride(), None if b is None else b.contiguous()) for w, b in weights), strict=True))


def own_product(out: Tensor, x: Tensor, weights: Sequence[Dense], tokens_in_a_tile: int = FEW_TOKENS) -> None:
    """`out` is contiguous. With one tile for any number of tokens, a token's bits are its own."""
    tile = tile_for(x, out.shape[1], tokens_in_a_tile)
    split = Split.of(tuple(w.matrix.shape[0] for w in weights), tile[1], cdiv(x.shape[1], tile[2]))

    def launch(grid: tuple[int, int], into: Tensor, parts: int) -> None:
        _matmul[grid](
            into, x, x.stride(), *parts_of(weights), x.shape[0], *split[:2], out.shape[1], x.shape[1], parts,
            split.steps, *tile, num_warps=4, num_stages=4, maxnreg=255,
        )  # fmt: skip

    split.run(out, tile[0], launch)

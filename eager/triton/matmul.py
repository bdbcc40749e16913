"""A Triton matmul for the few tokens of a decode step, and cuBLAS for more.

The Triton one takes several weights in one launch, and rounds as it stores. Under `invariant=True` it takes every call,
with one tile size, so that a token's bits do not depend on the other tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops import Dense
from graphswitch.ops.runtime.integers import ceil_div, next_power_of_2
from graphswitch.ops.runtime.scope import is_invariant

from .splitting import FEW_TOKENS, Split
from .tiles import contiguous, dot, load_f32, program_id, tile_range

_MIN_TOKENS = 16  # the rows of a matmul on tensor cores
_TILE_BYTES = 8192  # of weights; with a few in flight on each SM, the memory is kept busy


@triton.jit
def load_inputs(
    x: tl.tensor, strides: tl.tuple, token: tl.tensor, k: tl.tensor, tokens: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    """A tile of x, as [tokens, inputs]."""
    return tl.load(x + token * strides[0] + k[None, :] * strides[1], (token < tokens) & (k[None, :] < INPUTS), 0.0)


@triton.jit
def load_weights(
    matrix: tl.tensor, strides: tl.tuple, column: tl.tensor, k: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """A tile of the matrix, as [inputs, outputs]."""
    return tl.load(
        matrix + column * strides[0] + k[:, None] * strides[1], (column < OUTPUTS) & (k[:, None] < INPUTS), 0.0
    )


@Launchable
@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, matrices: tl.tuple, strides: tl.tuple, biases: tl.tuple,
    tokens: tl.tensor, TILES: tl.constexpr, STARTS: tl.constexpr, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    PARTS: tl.constexpr, STEPS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles of tokens vary fastest, so programs that run together share weights in L2."""
    token, tile = (
        tile_range(program_id(0) % tl.cdiv(tokens, TOKENS), TOKENS)[:, None],
        program_id(0) // tl.cdiv(tokens, TOKENS),
    )
    for i in tl.static_range(len(matrices)):
        if (tile >= TILES[i]) & (tile < TILES[i + 1]):
            column, acc = tile_range(tile - TILES[i], COLUMNS)[None, :], tl.zeros((TOKENS, COLUMNS), tl.float32)
            mask = column < STARTS[i + 1] - STARTS[i]
            for turn in range(PARTS):
                part, partial = program_id(1) + turn, tl.zeros((TOKENS, COLUMNS), tl.float32)
                for step in range(STEPS):
                    k = tile_range(part * STEPS + step, DEPTH)
                    w_tile = load_weights(matrices[i], strides[i], column, k, STARTS[i + 1] - STARTS[i], INPUTS)
                    partial = dot(load_inputs(x, x_strides, token, k, tokens, INPUTS), w_tile, partial)
                if biases[i] is not None:
                    partial += load_f32(biases[i] + column, mask & (part == 0))
                # Triton would fold a plain sum into the dot, which rounds differently.
                acc = tl.fma(partial, 1.0, acc)
            tl.store(out + (program_id(1) * tokens + token) * WIDTH + STARTS[i] + column, acc, (token < tokens) & mask)


def linear(x: Tensor, weights: Sequence[Dense], float32: bool) -> Tensor:
    widths = [weight.matrix.shape[0] for weight in weights]
    backend = backend_for(x)
    dtype = torch.float32 if float32 or backend == "cublas_float32" else x.dtype
    out = x.new_empty(x.shape[0], sum(widths), dtype=dtype)
    if backend == "triton":
        triton_matmul(out, x, weights, tile_tokens(x))
        return out
    for part, (matrix, bias) in zip(out.split(widths, 1), weights, strict=True):
        if part.numel():
            _cublas(part, x, matrix, bias)
    return out if float32 else out.to(x.dtype)


bulk_linear = linear


def backend_for(x: Tensor) -> str:
    """Unless torch's settings forbid it, cuBLAS may round partial sums to its output's dtype. So we ask for float32."""
    if is_invariant() or (x.itemsize == 2 and x.shape[0] <= FEW_TOKENS):
        return "triton"
    settings = torch.backends.cuda.matmul
    if x.dtype == torch.bfloat16 and settings.allow_bf16_reduced_precision_reduction:
        return "cublas_float32"
    if x.dtype == torch.float16 and settings.allow_fp16_reduced_precision_reduction:
        return "cublas_float32"
    return "cublas"


def variant(x: Tensor, *_: object) -> tuple[object, ...]:
    backend = backend_for(x)
    return (backend, tile_tokens(x), x.shape[0] <= FEW_TOKENS) if backend == "triton" else (backend,)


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


class Tile(NamedTuple):
    tokens: int
    columns: int  # outputs
    depth: int  # inputs


def tile_for(x: Tensor, outputs: int, tokens: int) -> Tile:
    """The widest tile that still leaves a program for each SM."""
    if tokens == FEW_TOKENS:
        return Tile(tokens, 64 if outputs >= 8192 else 32, 128 // x.itemsize)
    if outputs >= 16_384:
        columns = 64
    elif outputs >= 4096:
        columns = 32
    else:
        columns = 16
    return Tile(tokens, columns, min(_TILE_BYTES // x.itemsize // columns, max(next_power_of_2(x.shape[1]), 16)))


def dense_arguments(weights: Sequence[Dense]) -> tuple[tuple[object, ...], ...]:
    """The kernels' arguments for some weights: their matrices, the matrices' strides, and their biases."""
    by_weight = ((matrix, matrix.stride(), contiguous(bias)) for matrix, bias in weights)
    return tuple(zip(*by_weight, strict=True))


def triton_matmul(out: Tensor, x: Tensor, weights: Sequence[Dense], tokens_in_a_tile: int = FEW_TOKENS) -> None:
    """`out` is contiguous. With one tile size for any number of tokens, a token's bits do not depend on the batch."""
    tile = tile_for(x, out.shape[1], tokens_in_a_tile)
    split = Split.of(tuple(w.matrix.shape[0] for w in weights), tile.columns, ceil_div(x.shape[1], tile.depth))

    def launch(grid: tuple[int, int], into: Tensor, parts: int) -> None:
        _matmul[grid](
            into, x, x.stride(), *dense_arguments(weights), x.shape[0], split.first_tiles, split.first_outputs,
            out.shape[1], x.shape[1], parts, split.steps, *tile, num_warps=4, num_stages=4, maxnreg=255,
        )  # fmt: skip

    split.run(out, tile.tokens, launch)

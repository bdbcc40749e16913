"""cuBLAS, or under `invariant=True` a kernel in which a token's bits do not depend on the other tokens."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops import Dense
from graphswitch.ops.scope import is_invariant

from .tiles import dot, program, run_of, widened

_TOKENS = 64  # the rows of one of Hopper's warp-group products


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out: tl.tensor, out_stride: tl.tensor, x: tl.tensor, x_strides: tl.tuple,
    matrix: tl.tensor, matrix_strides: tl.tuple, bias: tl.tensor, tokens: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a whole sum. Tiles of tokens vary fastest, so those that run together share weights in L2."""
    tiles = tl.cdiv(tokens, TOKENS)
    token, column = run_of(program(0) % tiles, TOKENS)[:, None], run_of(program(0) // tiles, COLUMNS)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(INPUTS, DEPTH)):
        k = run_of(step, DEPTH)
        left = tl.load(
            x + token * x_strides[0] + k[None, :] * x_strides[1], (token < tokens) & (k[None, :] < INPUTS), 0.0
        )
        weights = matrix + column * matrix_strides[0] + k[:, None] * matrix_strides[1]
        total = dot(left, tl.load(weights, (column < OUTPUTS) & (k[:, None] < INPUTS), 0.0), total)
    if bias is not None:
        total += widened(bias + column, column < OUTPUTS)
    tl.store(out + token * out_stride + column, total, (token < tokens) & (column < OUTPUTS))


def linear(x: Tensor, weights: Sequence[Dense], float32: bool) -> Tensor:
    widths, kind = [len(weight.matrix) for weight in weights], variant(x)
    out = x.new_empty(len(x), sum(widths), dtype=torch.float32 if float32 or kind == "widened" else x.dtype)
    for part, (matrix, bias) in zip(out.split(widths, 1), weights, strict=True):
        if part.numel():
            (own_product if kind == "invariant" else _cublas)(part, x, matrix, bias)
    return out if float32 else out.to(x.dtype)


def variant(x: Tensor, *_: object) -> str:
    """Unless torch's settings forbid it, cuBLAS may round partial sums to its output's dtype; so that is widened."""
    if is_invariant():
        return "invariant"
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(x.dtype)
    rounds_early = name and getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction")
    return "widened" if rounds_early else "direct"


def _cublas(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    if out.dtype != x.dtype:
        torch.mm(x, matrix.T, out_dtype=out.dtype, out=out)
        if bias is not None:
            out += bias
    elif bias is None:
        torch.mm(x, matrix.T, out=out)
    else:
        torch.addmm(bias, x, matrix.T, out=out)


def own_product(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    outputs, inputs = matrix.shape
    # The tile follows the weight alone: as wide as still gives each of some 128 SMs a program for one token.
    columns = 128 if outputs >= 12_288 and x.itemsize == 2 else 64 if outputs >= 6_144 else 32
    _matmul[(triton.cdiv(len(x), _TOKENS) * triton.cdiv(outputs, columns),)](
        out, out.stride(0), x, x.stride(), matrix, matrix.stride(), None if bias is None else bias.contiguous(), len(x),
        outputs, inputs, _TOKENS, columns, 128 // x.itemsize, num_warps=4, num_stages=4,
    )  # fmt: skip

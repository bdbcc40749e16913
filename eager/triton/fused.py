"""With few tokens, one program has the same columns of gate and of up, and joins them before it stores."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops import Dense
from graphswitch.ops.runtime.scope import is_invariant

from . import matmul
from .activations import activated, in_halves
from .matmul import tile_of
from .tiles import cdiv, dot, program, run_of, widened


@triton.jit(do_not_specialize=["tokens"])
def _gated_matmul(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, matrices: tl.tuple, strides: tl.tuple, biases: tl.tuple,
    tokens: tl.tensor, KIND: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    token, column = run_of(0, TOKENS)[:, None], run_of(program(0), COLUMNS)[None, :]
    gate, up = tl.zeros((TOKENS, COLUMNS), tl.float32), tl.zeros((TOKENS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(INPUTS, DEPTH)):
        k = run_of(step, DEPTH)
        left = tl.load(
            x + token * x_strides[0] + k[None, :] * x_strides[1], (token < tokens) & (k[None, :] < INPUTS), 0.0
        )
        gate = dot(left, tile_of(matrices[0], strides[0], column, k, OUTPUTS, INPUTS), gate)
        up = dot(left, tile_of(matrices[1], strides[1], column, k, OUTPUTS, INPUTS), up)
    if biases[0] is not None:
        gate += widened(biases[0] + column, column < OUTPUTS)
    if biases[1] is not None:
        up += widened(biases[1] + column, column < OUTPUTS)
    tl.store(out + token * OUTPUTS + column, activated(gate, KIND) * up, (token < tokens) & (column < OUTPUTS))


def variant(x: Tensor, *_: object) -> tuple[str, object]:
    way, tile = matmul.variant(x)
    return "fused" if way == "own" and not is_invariant() else way, tile


def gated_linear(x: Tensor, weights: Sequence[Dense], kind: str) -> Tensor:
    out = x.new_empty(x.shape[0], outputs := weights[0].matrix.shape[0])
    if variant(x)[0] != "fused":
        return in_halves(out, matmul.linear(x, weights, True), kind)
    if out.numel():
        tile = matmul.tile_for(x, outputs, matmul.tile_tokens(x))
        _gated_matmul[(cdiv(outputs, tile[1]),)](
            out, x, x.stride(), *matmul.parts_of(weights), x.shape[0], kind, outputs, x.shape[1], *tile,
            num_warps=4, num_stages=3,
        )  # fmt: skip
    return out

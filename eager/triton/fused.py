"""With few tokens, one program has the same columns of gate and of up, and joins them before it stores."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.ops import Dense
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.scope import is_invariant

from . import matmul
from .activations import activate, gated_activation_into
from .matmul import load_weights
from .tiles import dot, load_f32, program_id, tile_range


@triton.jit(do_not_specialize=["tokens"])
def _gated_matmul(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, matrices: tl.tuple, strides: tl.tuple, biases: tl.tuple,
    tokens: tl.tensor, KIND: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tile_range(0, TOKENS)[:, None], tile_range(program_id(0), COLUMNS)[None, :]
    gate, up = tl.zeros((TOKENS, COLUMNS), tl.float32), tl.zeros((TOKENS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(INPUTS, DEPTH)):
        k = tile_range(step, DEPTH)
        x_tile = tl.load(
            x + token * x_strides[0] + k[None, :] * x_strides[1], (token < tokens) & (k[None, :] < INPUTS), 0.0
        )
        gate = dot(x_tile, load_weights(matrices[0], strides[0], column, k, OUTPUTS, INPUTS), gate)
        up = dot(x_tile, load_weights(matrices[1], strides[1], column, k, OUTPUTS, INPUTS), up)
    if biases[0] is not None:
        gate += load_f32(biases[0] + column, column < OUTPUTS)
    if biases[1] is not None:
        up += load_f32(biases[1] + column, column < OUTPUTS)
    tl.store(out + token * OUTPUTS + column, activate(gate, KIND) * up, (token < tokens) & (column < OUTPUTS))


def _is_fused(x: Tensor) -> bool:
    return matmul.backend_for(x) == "triton" and not is_invariant()


def variant(x: Tensor, *_: object) -> tuple[object, ...]:
    return _is_fused(x), *matmul.variant(x)


def gated_linear(x: Tensor, weights: Sequence[Dense], kind: str) -> Tensor:
    outputs = weights[0].matrix.shape[0]
    out = x.new_empty(x.shape[0], outputs)
    if not _is_fused(x):
        return gated_activation_into(out, matmul.linear(x, weights, float32=True), kind)
    if out.numel():
        tile = matmul.tile_for(x, outputs, matmul.tile_tokens(x))
        _gated_matmul[(ceil_div(outputs, tile.columns),)](
            out, x, x.stride(), *matmul.dense_arguments(weights), x.shape[0], kind, outputs, x.shape[1], *tile,
            num_warps=4, num_stages=3,
        )  # fmt: skip
    return out

"""One program for each block of a row's tokens."""

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import ceil_div

from .tiles import program_id, tile_range, warps_for

_BLOCK = 1024


@Launchable
@triton.jit(do_not_specialize=["count"])
def _steer(
    out: tl.tensor, logits: tl.tensor, strides: tl.tuple, masks: tl.tensor, mask_strides: tl.tuple,
    ids: tl.tensor, biases: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, token = program_id(0), tile_range(program_id(1), BLOCK)
    x = tl.load(logits + row * strides[0] + token * strides[1], token < VOCAB, 0.0)
    for index in range(count):
        x = tl.where(token == tl.load(ids + row * count + index), x + tl.load(biases + row * count + index), x)
    if masks is not None:
        byte = tl.load(masks + row * mask_strides[0] + token // 8 * mask_strides[1], token < VOCAB, 0).to(tl.int32)
        x = tl.where((byte >> (token % 8).to(tl.int32) & 1) == 1, x, float("-inf"))
    tl.store(out + row * VOCAB + token, x, token < VOCAB)


def variant(logits: Tensor, masks: Tensor, *_: Tensor) -> bool:
    return bool(masks.shape[1])


def steer_logits(logits: Tensor, masks: Tensor, bias_ids: Tensor, biases: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape)
    if len(out):
        _steer[len(out), ceil_div(out.shape[1], _BLOCK)](
            out, logits, logits.stride(), masks if masks.shape[1] else None, masks.stride(), bias_ids.contiguous(),
            biases.contiguous(), biases.shape[1], out.shape[1], _BLOCK, num_warps=warps_for(_BLOCK),
        )  # fmt: skip
    return out

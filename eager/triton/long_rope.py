"""One program a token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import next_power_of_2

from .rope import store_angles
from .tiles import find_row, load_f32, program_id, tile_range


@Launchable
@triton.jit(do_not_specialize=["rows"])
def _long_angles(
    out: tl.tensor, positions: tl.tensor, starts: tl.tensor, lengths: tl.tensor, short: tl.tensor, long: tl.tensor,
    trained: tl.tensor, scale: tl.tensor, rows: tl.tensor, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, pair = program_id(0), tile_range(0, WIDTH)
    position, mask = tl.load(positions + token), pair < PAIRS
    is_long = tl.maximum(tl.load(lengths + find_row(token, starts, rows, 1, None)), position + 1) > trained
    frequency = tl.where(is_long, load_f32(long + pair, mask), load_f32(short + pair, mask))
    store_angles(out, token, pair, position, frequency, scale, PAIRS)


def long_rope_angles(
    positions: Tensor, query_starts: Tensor, lengths: Tensor, short: Tensor, long: Tensor, trained: int, scale: float
) -> Tensor:
    out = short.new_empty(len(positions), 2, len(short), dtype=torch.float32)
    if out.numel():
        tensors = (tensor.contiguous() for tensor in (positions, query_starts, lengths, short, long))
        _long_angles[(len(out),)](
            out, *tensors, trained, float(scale), len(lengths), len(short), next_power_of_2(len(short)),
            num_warps=2,
        )  # fmt: skip
    return out

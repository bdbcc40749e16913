"""ggml's quantised types. Each function takes blocks [rows, blocks, bytes], and changes no weight's value."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphswitch.models.quantised.coded import Codes


def _halves(stored: Tensor) -> Tensor:
    return stored.contiguous().view(torch.half)


def _nibbles(stored: Tensor, run: int) -> Tensor:
    """Each run of bytes holds a run of codes in its low halves, and the next in its high ones."""
    runs = stored.contiguous().unflatten(2, (-1, 1, run))
    return torch.cat([runs & 15, runs >> 4], 3).flatten(2)


def _planes(stored: Tensor, width: int) -> Tensor:
    """From [..., bytes] to [..., planes, bytes]: each byte's fields of that width, the lowest first, times 16."""
    return torch.stack([(stored >> shift & 2**width - 1) << 4 for shift in range(0, 8, width)], -2)


def _five_bits(blocks: Tensor) -> Tensor:
    """A block ends in a top bit for each code, and then their low halves."""
    tops = np.unpackbits(blocks[..., -20:-16].contiguous().numpy(), bitorder="little")
    return _nibbles(blocks[..., -16:], 16).flatten(1).add_(torch.from_numpy(tops).view(len(blocks), -1), alpha=16)


def _q4_0(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., 2:], 16).flatten(1), 4, _halves(blocks[..., :2])[..., 0])


def _q8_0(blocks: Tensor) -> Codes:
    return Codes((blocks[..., 2:] ^ 128).flatten(1), 8, _halves(blocks[..., :2])[..., 0])


def _q4_1(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., 4:], 16).flatten(1), 4, _times(_halves(blocks[..., :4]), -1), span=1)


def _q5_0(blocks: Tensor) -> Codes:
    return Codes(_five_bits(blocks), 5, _times(_halves(blocks[..., :2]), 16), span=1)


def _q5_1(blocks: Tensor) -> Codes:
    return Codes(_five_bits(blocks), 5, _times(_halves(blocks[..., :4]), -1), span=1)


def _times(scales: Tensor, factor: int) -> Tensor:
    return scales * scales.new_tensor([1, factor])


def _six_bit_steps(stored: Tensor) -> Tensor:
    """The first four groups' steps have a byte each. Their spare bits top up the nibbles of the other four."""
    firsts, nibbles = stored[..., :8].unflatten(2, (2, 4)), stored[..., None, 8:]
    others = torch.cat([nibbles & 15, nibbles >> 4], 2) | firsts >> 6 << 4
    return torch.cat([firsts & 63, others], 3).mT.flatten(1, 2).view(torch.int8)


def _q4_k(blocks: Tensor) -> Codes:
    codes = _nibbles(blocks[..., -128:], 32).flatten(1)
    return Codes(codes, 4, _halves(blocks[..., :4]), _six_bit_steps(blocks[..., 4:16]), 8)


def _q5_k(blocks: Tensor) -> Codes:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | _planes(blocks[..., 16:48], 1).flatten(1), bits=5)


def _q6_k(blocks: Tensor) -> Codes:
    lows, tops = _nibbles(blocks[..., :128], 64), _planes(blocks[..., 128:192].unflatten(2, (2, 32)), 2)
    codes = lows.flatten(1) | tops.flatten(1)
    steps = blocks[..., 192:208].view(torch.int8).reshape(len(blocks), -1, 2)
    return Codes(codes, 6, _times(_halves(blocks[..., 208:]), 1), steps, 8)


READERS: dict[str, Callable[[Tensor], Codes]] = {"Q4_0": _q4_0, "Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1}
READERS |= {"Q8_0": _q8_0, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k}

"""ggml's quantised types. Each reader takes blocks [rows, blocks, bytes], and changes no weight's value."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphswitch.models.quantised.coded import Codes


def _float16(stored: Tensor) -> Tensor:
    return stored.contiguous().view(torch.half)


def _scales_and_mins(stored: Tensor, min_factor: int) -> Tensor:
    """[rows, blocks, 2]: a block's scale, and the factor times its min. A block with no min uses its scale for one."""
    values = _float16(stored)
    return values * values.new_tensor([1, min_factor])


def _nibbles(stored: Tensor, run: int) -> Tensor:
    """[rows, codes]. Each `run` bytes hold that many codes in their low nibbles, and the next in their high ones."""
    runs = stored.contiguous().unflatten(2, (-1, 1, run))
    return torch.cat([runs & 15, runs >> 4], 3).flatten(1)


def _high_bits(stored: Tensor, width: int) -> Tensor:
    """[rows, codes]: each byte's fields of that width, the lowest field of all bytes first, moved above a nibble."""
    mask = 2**width - 1
    planes = [((stored >> shift) & mask) << 4 for shift in range(0, 8, width)]
    return torch.stack(planes, -2).flatten(1)


def _five_bit_codes(blocks: Tensor) -> Tensor:
    """A block ends in four bytes with a top bit for each code, and then 16 bytes of nibbles."""
    top_bits = np.unpackbits(blocks[..., -20:-16].contiguous().numpy(), bitorder="little")
    return _nibbles(blocks[..., -16:], 16).add_(torch.from_numpy(top_bits).view(len(blocks), -1), alpha=16)


def _six_bit_steps(stored: Tensor) -> Tensor:
    """A K-quant's scale and min for each of its eight groups, from 12 bytes.

    The first four groups have a byte for each. The two spare bits of those bytes top up the other four's nibbles.
    """
    first_groups, nibbles = stored[..., :8].unflatten(2, (2, 4)), stored[..., None, 8:]
    last_groups = torch.cat([nibbles & 15, nibbles >> 4], 2) | ((first_groups >> 6) << 4)
    return torch.cat([first_groups & 63, last_groups], 3).mT.flatten(1, 2).view(torch.int8)


def _q4_0(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., 2:], 16), bits=4, scales=_float16(blocks[..., :2])[..., 0])


def _q8_0(blocks: Tensor) -> Codes:
    unsigned = blocks[..., 2:] ^ 128
    return Codes(unsigned.flatten(1), bits=8, scales=_float16(blocks[..., :2])[..., 0])


def _q4_1(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., 4:], 16), bits=4, scales=_scales_and_mins(blocks[..., :4], -1), span=1)


def _q5_0(blocks: Tensor) -> Codes:
    return Codes(_five_bit_codes(blocks), bits=5, scales=_scales_and_mins(blocks[..., :2], 16), span=1)


def _q5_1(blocks: Tensor) -> Codes:
    return Codes(_five_bit_codes(blocks), bits=5, scales=_scales_and_mins(blocks[..., :4], -1), span=1)


def _q4_k(blocks: Tensor) -> Codes:
    codes, steps = _nibbles(blocks[..., -128:], 32), _six_bit_steps(blocks[..., 4:16])
    return Codes(codes, bits=4, scales=_float16(blocks[..., :4]), steps=steps, span=8)


def _q5_k(blocks: Tensor) -> Codes:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | _high_bits(blocks[..., 16:48], 1), bits=5)


def _q6_k(blocks: Tensor) -> Codes:
    codes = _nibbles(blocks[..., :128], 64) | _high_bits(blocks[..., 128:192].unflatten(2, (2, 32)), 2)
    steps = blocks[..., 192:208].view(torch.int8).reshape(len(blocks), -1, 2)
    return Codes(codes, bits=6, scales=_scales_and_mins(blocks[..., 208:], 1), steps=steps, span=8)


READERS: dict[str, Callable[[Tensor], Codes]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}

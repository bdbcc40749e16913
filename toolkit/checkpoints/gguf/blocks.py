"""ggml's quantised types. Each reader takes blocks [rows, blocks, bytes], and changes no weight's value."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphswitch.models.quantised.coded import Codes

_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_FP4_LEVELS = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12  # twice the values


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


def _fields(stored: Tensor, width: int) -> Tensor:
    """[rows, fields]: each byte's fields of that width, the lowest field of all the last dim's bytes first."""
    return torch.stack([stored >> shift & 2**width - 1 for shift in range(0, 8, width)], -2).flatten(1)


def _high_bits(stored: Tensor, width: int) -> Tensor:
    return _fields(stored, width) << 4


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


def _two_bit_codes(stored: Tensor) -> Tensor:
    return _fields(stored.unflatten(2, (2, 32)), 2)


def _q2_k(blocks: Tensor) -> Codes:
    steps = blocks[..., :16].view(torch.int8).reshape(len(blocks), -1, 2)
    return Codes(_two_bit_codes(blocks[..., 16:80]), bits=2, scales=_float16(blocks[..., 80:]), steps=steps, span=8)


def _q3_k(blocks: Tensor) -> Codes:
    codes = _two_bit_codes(blocks[..., 32:96]) | _fields(blocks[..., :32], 1) << 2
    steps = (_fields(blocks[..., 96:104], 4) | _high_bits(blocks[..., 104:108], 2)).view(torch.int8) - 32
    scales = _scales_and_mins(blocks[..., 108:], 1)
    return Codes(codes, bits=3, scales=scales, steps=steps.view(len(blocks), -1, 2), span=8)


def _iq4_nl(blocks: Tensor) -> Codes:
    return Codes(_nibbles(blocks[..., 2:], 16), bits=4, scales=_float16(blocks[..., :2]), span=1, levels=_IQ4_LEVELS)


def _iq4_xs(blocks: Tensor) -> Codes:
    steps = (_fields(blocks[..., 4:8, None], 4) | _high_bits(blocks[..., 2:4, None], 2)).view(torch.int8) - 32
    codes, scales = _nibbles(blocks[..., 8:], 16), _float16(blocks[..., :2])
    return Codes(codes, bits=4, scales=scales, steps=steps[..., None], span=8, levels=_IQ4_LEVELS)


def _mxfp4(blocks: Tensor) -> Codes:
    scales = (blocks[..., :1].double() - 128).exp2().bfloat16()
    return Codes(_nibbles(blocks[..., 1:], 16), bits=4, scales=scales, span=1, levels=_FP4_LEVELS)


READERS: dict[str, Callable[[Tensor], Codes]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}

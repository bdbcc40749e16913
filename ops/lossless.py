"""bfloat16 weights in 12 bits each, for a matmul of a few tokens. Nearly all of a matrix's exponents lie among 16."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .matmul import Dense, linear
from .runtime.draw import Draw
from .runtime.integers import ceil_div
from .runtime.registry import op

ROWS = 8  # of a tile
COLUMNS = 32  # the number of inputs must be a multiple of this
_WEIGHTS_PER_PATCH = 512  # with more patches than this allows, decoding would be no faster
_NO_PATCH = torch.iinfo(torch.int64).max
_CHUNK = 2**17  # weights that are packed together, in the CPU's cache


class Packed(NamedTuple):
    """A bfloat16 weight together with its packed copy.

    A weight's code is its sign, then its exponent less the lowest of the 16, then its 7 bits of mantissa. Each column
    of a tile takes three words. Their low halves hold rows 0 to 3 and their high halves rows 4 to 7. The first three of
    four rows have a half each, with the sign in bit 15 and the rest in bits 0 to 10. The fourth row's code fills bits
    11 to 14 of all three, from its lowest bits up.

    Attributes:
        words: int32 [3, tiles, inputs].
        lowest: int64 [1], the lowest exponent.
        patches: the weights whose exponents are outside the 16. Each is `place << 16 | bits`, where the place counts
            through [tile, column, row]. They are sorted, and padded so that matrices of one shape compile once.
    """

    matrix: Tensor
    bias: Tensor | None
    words: Tensor
    lowest: Tensor
    patches: Tensor


def pack(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The last three fields of `Packed`, or None for a matrix that is of another kind or has too many patches."""
    outputs, inputs = matrix.shape
    if matrix.dtype != torch.bfloat16 or not matrix.is_cpu or matrix.stride(1) != 1 or inputs % COLUMNS:
        return None
    bits, tiles = matrix.detach().view(torch.int16), ceil_div(outputs, ROWS)
    lowest = _lowest_exponent(bits)
    words = matrix.new_empty(3, tiles, inputs, dtype=torch.int32)
    max_patches = tiles * ROWS * inputs // _WEIGHTS_PER_PATCH + 1
    patches = matrix.new_full((max_patches,), _NO_PATCH, dtype=torch.int64)
    patch_count, chunk_tiles = 0, max(1, _CHUNK // (ROWS * inputs))
    for first in range(0, tiles, chunk_tiles):
        rows = bits[first * ROWS : (first + chunk_tiles) * ROWS]
        rows = functional.pad(rows, (0, 0, 0, -len(rows) % ROWS), value=lowest << 7).view(-1, ROWS, inputs)
        offsets = (rows & 0x7FFF) - (lowest << 7)  # within the 16 exponents, these fit 11 bits
        tile, row, column = (offsets >> 11).nonzero().unbind(1)
        if patch_count + len(tile) > max_patches:
            return None
        places = ((first + tile) * inputs + column) * ROWS + row
        found = (places << 16) | (rows[tile, row, column].long() & 0xFFFF)
        patches[patch_count : patch_count + len(found)] = found.sort().values
        patch_count += len(found)
        _write_words(words[:, first : first + chunk_tiles], codes=(rows & -0x8000) | (offsets & 0x7FF))
    return words, patches.new_tensor([lowest]), patches


def _lowest_exponent(bits: Tensor) -> int:
    """The first of the 16 consecutive exponents that cover the most weights, judged by a sample of the rows."""
    exponents = (bits[:: 1 + bits.numel() // _CHUNK] >> 7) & 255
    counts = exponents.flatten().bincount(minlength=256)
    return int(counts.unfold(0, 16, 1).sum(1).argmax())


def _write_words(words: Tensor, codes: Tensor) -> None:
    """Lay int16 codes [tiles, 8, inputs] out in words [3, tiles, inputs], as `Packed` describes."""
    *first_three, fourth = codes.view(len(codes), 2, 4, -1).unbind(2)  # each is [tiles, half of a word, inputs]
    fourth_in_pieces = (fourth & 0xF) << 11, (fourth & 0xF0) << 7, ((fourth & 0x700) << 3) | ((fourth >> 1) & 0x4000)
    for plane, code, piece in zip(words, first_three, fourth_in_pieces, strict=True):
        low, high = (code | piece).int().unbind(1)
        plane.copy_((low & 0xFFFF) | (high << 16))


@op(shapes={"x": "bfloat16[tokens, inputs]"}, sums_over="inputs", invariant_over="tokens")
def packed_linear(x: Tensor, weights: Sequence[Packed], float32: bool = False) -> Tensor:
    """`linear`, with the same bits. It reads the packed copies for one token, or with bf16 instructions up to 6."""
    result: Tensor = linear.definition(x, [Dense(w.matrix, w.bias) for w in weights], float32)
    return result


@packed_linear.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    inputs, weights = COLUMNS * draw.size(1, draw.choice([4, 80])), []
    for _ in range(draw.size(1, 3)):
        outputs = draw.size(1, 40)
        values = draw.floats(outputs, inputs, dtype=torch.bfloat16, scale=inputs**-0.5)
        matrix = values.where(values.abs() > 2**-12, 2**-12).contiguous()
        if matrix.numel() >= _WEIGHTS_PER_PATCH * ROWS:
            matrix[draw.size(0, outputs - 1), draw.size(0, inputs - 1)] = draw.choice([0, -1e-9])
        copy = pack(matrix)
        assert copy is not None
        weights.append(Packed(matrix, draw.floats(outputs, dtype=torch.bfloat16) if draw.flag() else None, *copy))
    x = draw.floats(draw.choice([1, 1, 0, 3, 6, 7]), inputs, dtype=torch.bfloat16)
    return {"x": x, "weights": weights, "float32": draw.flag()}

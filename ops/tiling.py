"""Puts a checkpoint's codes into the tiles of `Quantised`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .quantised import GROUP, MIDDLES, TILE, fields_of
from .runtime.draw import Draw
from .runtime.integers import ceil_div
from .runtime.registry import op


@op(shapes={"rows": "uint8[outputs, width]", "tiles": "uint8[count, groups, bits, 64]"}, mutates=["tiles"], exact=True)
def tile_codes(rows: Tensor, tiles: Tensor, in_pairs: bool = False) -> None:
    """Each row has whole groups of codes, a byte each or, `in_pairs`, two of 4 bits with the first in the low half."""
    codes = torch.stack([rows & 15, rows >> 4], -1).flatten(1) if in_pairs else rows
    count, groups, bits, _ = tiles.shape
    codes = functional.pad(codes, (0, 0, 0, count * TILE - len(codes))).reshape(count, TILE, groups, 8, 4)
    quads = codes.permute(0, 2, 3, 1, 4).flatten(3)  # [tiles, groups, 8, 64]
    tiles.zero_()
    for quad in range(8):
        for row, shift, width, place in fields_of(bits, quad):
            tiles[:, :, row] |= (quads[:, :, quad] >> place & 2**width - 1) << shift


@tile_codes.check
def _check(rows: Tensor, tiles: Tensor, in_pairs: bool) -> None:
    count, groups, bits, _ = tiles.shape
    codes_per_byte, allowed_bits = (2, (4,)) if in_pairs else (1, tuple(MIDDLES))
    fits = count == ceil_div(len(rows), TILE) and groups * GROUP == rows.shape[1] * codes_per_byte
    if not (fits and bits in allowed_bits and rows.is_contiguous() and tiles.is_contiguous()):
        raise ValueError(f"contiguous rows {list(rows.shape)} must fill contiguous tiles {list(tiles.shape)}")


@tile_codes.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    outputs, groups, bits = draw.size(1, 40), draw.size(1, 5), draw.choice(list(MIDDLES))
    in_pairs = bits == 4 and draw.flag()
    rows = draw.integers(outputs, groups * GROUP // (2 if in_pairs else 1), low=0, end=256).to(torch.uint8)
    tiles = torch.full((ceil_div(outputs, TILE), groups, bits, 64), 7, dtype=torch.uint8)
    return {"rows": draw.place(rows, dense=True), "tiles": draw.place(tiles, dense=True), "in_pairs": in_pairs}

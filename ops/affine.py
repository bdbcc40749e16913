"""The layout that holds other programs' quantised weights exactly: K-quants, zero points and any group size."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.integers import ceil_div
from .runtime.registry import op
from .runtime.shapes import TensorType, bind_dims, check_range

GROUP, TILE = 32, 16  # inputs whose codes lie together; outputs that lie side by side
MIDDLES = {4: 0, 5: 0, 6: 32, 8: 128}  # by the number of bits
_SHAPES = {
    "codes": "uint8[tiles, groups, bits, 64]",
    "scales": "float[tiles, blocks, 2, 16]",
    "steps": "int8[tiles, groups, 2, 16]",
}
_TYPES = {name: TensorType.parse(shape) for name, shape in (_SHAPES | {"order": "int64[inputs]"}).items()}


class Affine(NamedTuple):
    """A matrix [outputs, inputs], or a stack of them, padded to whole tiles and groups.

    Each group has two factors: the two scales of its block of `span` groups, times its own two `steps` if there are
    any. With q its code less the middle one, a weight is q * first - second. With 6 bits, it is q * first in the first
    half of the group, and q * second in the other.

    Codes of 4 and 8 bits lie as in `Quantised`, and so do the low four bits of the others. A fifth row has the top bit
    of each 5-bit code of quad r in its bit r. With 6 bits, a fifth and a sixth row have the top two of four quads each.
    """

    codes: Tensor
    scales: Tensor
    outputs: int
    bias: Tensor | None = None  # [matrices * outputs]
    steps: Tensor | None = None
    span: int = 1
    order: Tensor | None = None  # for each of its columns, the input that it multiplies

    @property
    def matrices(self) -> int:
        return self.codes.shape[0] // ceil_div(self.outputs, TILE)


def whole_codes(codes: Tensor) -> Tensor:
    """[tiles, groups, 8 quads, 64], a byte each."""
    if (bits := codes.shape[2]) == 8:
        return codes
    low = torch.cat([codes[:, :, :4] & 15, codes[:, :, :4] >> 4], dim=2)
    if bits == 4:
        return low
    width = bits - 4
    tops = [codes[:, :, 4 + quad * width // 8] >> (quad * width % 8) & (2**width - 1) for quad in range(8)]
    return low | torch.stack(tops, dim=2) << 4


def affine_tiles(codes: Tensor, scales: Tensor, steps: Tensor | None, span: int) -> Tensor:
    """The float32 weights, as [tiles, 16, padded inputs]."""
    q: Tensor = (whole_codes(codes).float() - MIDDLES[codes.shape[2]]).unflatten(3, (TILE, 4))
    factors = scales.float()[:, torch.arange(codes.shape[1], device=codes.device) // span]
    factors = (factors if steps is None else factors * steps)[..., None]
    if codes.shape[2] == 6:
        weights = q * factors.repeat_interleave(4, dim=2)
    else:
        weights = q * factors[:, :, :1] - factors[:, :, 1:]
    return weights.permute(0, 3, 1, 2, 4).flatten(2)


@op(shapes={"token_ids": "int64[tokens]", **_SHAPES}, invariant_over="tokens")
def affine_embedding(
    token_ids: Tensor, codes: Tensor, scales: Tensor, hidden: int, steps: Tensor | None = None, span: int = 1
) -> Tensor:
    """Each token's row of an `Affine` matrix that has no order, in float32."""
    at = token_ids // TILE
    tiles = affine_tiles(codes[at], scales[at], None if steps is None else steps[at], span)
    return tiles[torch.arange(tiles.shape[0], device=tiles.device), token_ids % TILE, :hidden]


def check_affine(w: Affine, inputs: int) -> None:
    given = {name: getattr(w, name) for name in _TYPES if name in ("codes", "scales") or getattr(w, name) is not None}
    dims = bind_dims({name: _TYPES[name] for name in given}, given)
    if dims["bits"] not in MIDDLES or inputs < 1 or dims["groups"] != ceil_div(inputs, GROUP):
        raise ValueError(f"codes of shape {list(w.codes.shape)} are not 4, 5, 6 or 8 bits for {inputs} inputs")
    if type(w.span) is not int or w.span < 1 or dims["blocks"] != ceil_div(dims["groups"], w.span):
        raise ValueError(f"{dims['blocks']} blocks of {w.span!r} groups do not make {dims['groups']} groups")
    if not all(tensor.is_contiguous() for tensor in given.values()) or dims.get("inputs", inputs) != inputs:
        raise ValueError("codes, scales, steps and order must be contiguous, and an order must have every input")
    if w.order is not None:
        check_range("order", w.order, 0, inputs)


@affine_embedding.check
def _check(token_ids: Tensor, codes: Tensor, scales: Tensor, hidden: int, steps: Tensor | None, span: int) -> None:
    check_affine(Affine(codes, scales, 0, None, steps, span), hidden)
    check_range("token_ids", token_ids, 0, len(codes) * TILE)


def draw_affine(draw: Draw, matrices: int, outputs: int, inputs: int) -> Affine:
    tiles, groups = matrices * ceil_div(outputs, TILE), ceil_div(inputs, GROUP)
    bits, span, has_steps = draw.choice(list(MIDDLES)), draw.choice([1, 2, 8]), draw.flag()
    codes = draw.integers(tiles * groups * bits * 64, low=draw.choice([0, 0, 255]), end=256).to(torch.uint8)
    steps = draw.integers(tiles * groups * 2 * TILE, low=-128, end=128).to(torch.int8).view(tiles, groups, 2, TILE)
    size = inputs**-0.5 / 2**bits / (64 if has_steps else 1)
    scales = draw.floats(tiles, ceil_div(groups, span), 2, TILE, dtype=torch.float32, scale=size)
    scales = scales * torch.tensor([[1], [1 if bits == 6 else 2 ** (bits - 1)]])
    return Affine(
        draw.place(codes.reshape(tiles, groups, bits, 64), dense=True),
        draw.place(scales.to(draw.choice([torch.half, torch.bfloat16, torch.float32])), dense=True),
        outputs,
        draw.floats(matrices * outputs) if draw.flag() else None,
        draw.place(steps, dense=True) if has_steps else None,
        span,
        draw.place(draw.permutation(inputs), dense=True) if draw.choice([False, False, True]) else None,
    )


@affine_embedding.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    vocab, hidden = draw.size(1, 40), draw.size(1, 300)
    w, token_ids = draw_affine(draw, 1, vocab, hidden), draw.integers(draw.size(0, 9), low=0, end=vocab)
    return {"token_ids": token_ids, "hidden": hidden} | {name: getattr(w, name) for name in (*_SHAPES, "span")}

"""Experts in MXFP4, the 4-bit format of gpt-oss, read as its checkpoints lay them out."""

from typing import Any

import torch
from torch import Tensor

from .experts import check_routes, chosen
from .runtime.draw import Draw
from .runtime.registry import op


@op(
    shapes={
        "x": "T[tokens, copies, inputs]",
        "blocks": "uint8[stacked, outputs, groups, 16]",
        "exponents": "uint8[stacked, outputs, groups]",
        "bias": "T[stacked, outputs]",
        "experts": "int64[tokens, choices]",
    },
    sums_over="inputs",
    invariant_over="tokens",
)
def mxfp4_routed_linear(x: Tensor, blocks: Tensor, exponents: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
    """As `routed_linear`, for one stack. Unlike `quantised_routed_linear`, it does not round x.

    Each byte holds two weights, the earlier in its low half. Four bits are a sign and the number of one of 0, 0.5, 1,
    1.5, 2, 3, 4 and 6. Each group of 32 is scaled by 2^(exponent - 127), or by 0 if the exponent is 0.
    """
    every = [torch.einsum("tci,oi->tco", x.float(), weights_of(*each)) for each in zip(blocks, exponents, strict=True)]
    return chosen([torch.stack(every, dim=1) + bias[:, None]], experts, 1).to(x.dtype)


def weights_of(blocks: Tensor, exponents: Tensor) -> Tensor:
    """In float32, as [..., outputs, inputs]."""
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
    number = (codes & 7).float()
    size = torch.where(number < 5, number / 2, torch.where(number < 7, number - 2, 6))
    return (size.where(codes < 8, -size) * (exponents.int() << 23).view(torch.float32)[..., None]).flatten(-2)


@mxfp4_routed_linear.check
def _check(x: Tensor, blocks: Tensor, exponents: Tensor, bias: Tensor, experts: Tensor) -> None:
    if x.shape[2] != 32 * blocks.shape[2] or not blocks.numel():
        raise ValueError(f"x has {x.shape[2]} inputs, but blocks of shape {list(blocks.shape)} have 32 in each group")
    if not blocks.is_contiguous() or not exponents.is_contiguous():
        raise ValueError("blocks and exponents must be contiguous")
    check_routes(x, [blocks.shape[:2]], experts, 1)


@mxfp4_routed_linear.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    shape = stacked, outputs, groups = draw.size(1, 4), draw.size(1, 70), draw.size(1, 6)
    tokens, choices = draw.size(0, draw.choice([3, 12, 90])), draw.size(1, 3)

    def packed(low: int, end: int, *last: int) -> Tensor:
        values = draw.integers(stacked * outputs * groups, *last, low=low, end=end)
        return draw.place(values.to(torch.uint8).reshape(*shape, *last), dense=True)

    return {
        "x": draw.floats(tokens, draw.choice([1, choices]), 32 * groups),
        "blocks": packed(0, 256, 16),
        "exponents": packed(draw.choice([119, 119, 0]), 124),
        "bias": draw.floats(stacked, outputs),
        "experts": draw.integers(tokens, choices, low=0, end=stacked),
    }

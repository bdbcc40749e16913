"""Experts in MXFP4, the 4-bit format of gpt-oss, read as its checkpoints lay them out."""

from typing import Any

import torch
from torch import Tensor

from .experts import check_routes, select_experts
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

    Each byte holds two weights, the earlier in its low half. Four bits are a sign and an index into 0, 0.5, 1,
    1.5, 2, 3, 4 and 6. Each group of 32 is scaled by 2^(exponent - 127), or by 0 if the exponent is 0.
    """
    by_expert = [
        torch.einsum("tci,oi->tco", x.float(), weights_of(expert_blocks, expert_exponents))
        for expert_blocks, expert_exponents in zip(blocks, exponents, strict=True)
    ]
    return select_experts([torch.stack(by_expert, dim=1) + bias[:, None]], experts, parts=1).to(x.dtype)


def weights_of(blocks: Tensor, exponents: Tensor) -> Tensor:
    """In float32, as [..., outputs, inputs]."""
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
    index = (codes & 7).float()
    magnitude = torch.where(index < 5, index / 2, torch.where(index < 7, index - 2, 6))
    scales = (exponents.int() << 23).view(torch.float32)  # an exponent's place in a float32
    return (magnitude.where(codes < 8, -magnitude) * scales[..., None]).flatten(-2)


@mxfp4_routed_linear.check
def _check(x: Tensor, blocks: Tensor, exponents: Tensor, bias: Tensor, experts: Tensor) -> None:
    if x.shape[2] != 32 * blocks.shape[2] or not blocks.numel():
        raise ValueError(f"x has {x.shape[2]} inputs, but blocks of shape {list(blocks.shape)} have 32 in each group")
    if not blocks.is_contiguous() or not exponents.is_contiguous():
        raise ValueError("blocks and exponents must be contiguous")
    check_routes(x, [blocks.shape[:2]], experts, parts=1)


@mxfp4_routed_linear.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    stacked, outputs, groups = draw.size(1, 4), draw.size(1, 70), draw.size(1, 6)
    tokens, choices = draw.size(0, draw.choice([3, 12, 90])), draw.size(1, 3)

    def draw_bytes(low: int, end: int, *last: int) -> Tensor:
        values = draw.integers(stacked * outputs * groups, *last, low=low, end=end)
        return draw.place(values.to(torch.uint8).reshape(stacked, outputs, groups, *last), dense=True)

    return {
        "x": draw.floats(tokens, draw.choice([1, choices]), 32 * groups),
        "blocks": draw_bytes(0, 256, 16),
        "exponents": draw_bytes(draw.choice([119, 119, 0]), 124),
        "bias": draw.floats(stacked, outputs),
        "experts": draw.integers(tokens, choices, low=0, end=stacked),
    }

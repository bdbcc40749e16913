"""Low-rank adapters (LoRA), unmerged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import TensorType, bind_dims

_TYPES = {
    "x": TensorType.parse("float[tokens, inputs]"),
    "down": TensorType.parse("T[rank, inputs]"),
    "up": TensorType.parse("T[outputs, rank]"),
}


class LowRank(NamedTuple):
    """An adapter: `down` [rank, inputs] and `up` [outputs, rank], for the outputs from `column` on."""

    down: Tensor
    up: Tensor
    scale: float = 1.0
    column: int = 0


@op(
    shapes={"y": "float[tokens, outputs]", "x": "float[tokens, inputs]"},
    mutates=["y"],
    invariant_over="tokens",
)
def add_low_rank(y: Tensor, x: Tensor, adapters: Sequence[LowRank]) -> None:
    """Add scale * x @ down.T @ up.T into each adapter's columns of y, in turn. Works in float32; each rounds once."""
    for down, up, scale, column in adapters:
        part = y[:, column : column + up.shape[0]]
        part.copy_(part + scale * functional.linear(functional.linear(x.float(), down.float()), up.float()))


@add_low_rank.check
def _check(y: Tensor, x: Tensor, adapters: Sequence[LowRank]) -> None:
    if not isinstance(adapters, list | tuple) or not all(isinstance(adapter, LowRank) for adapter in adapters):
        raise TypeError("adapters must be a list of gs.ops.LowRank(down, up, scale, column)")
    for down, up, _, column in adapters:
        bind_dims(_TYPES, {"x": x, "down": down, "up": up})
        if type(column) is not int or not 0 <= column <= y.shape[1] - len(up):
            raise ValueError(f"an adapter of {len(up)} outputs at column {column!r} does not fit y's {y.shape[1]}")


@add_low_rank.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    tokens, inputs = draw.size(0, draw.choice([3, 30])), draw.size(16, 200)
    adapters, end = [], 0
    for _ in range(draw.size(1, 3)):
        rank, outputs, dtype = (
            draw.choice([1, 8, 13, 32, 40]),
            draw.size(1, 70),
            draw.choice([torch.float32, draw.dtype]),
        )
        down, up = draw.floats(rank, inputs, dtype=dtype, scale=inputs**-0.5), draw.floats(outputs, rank, dtype=dtype)
        adapters.append(LowRank(down, up, scale=draw.choice([1.0, 0.25]), column=end + draw.size(0, 2)))
        end = adapters[-1].column + outputs
    return {"y": draw.floats(tokens, end + draw.size(0, 2)), "x": draw.floats(tokens, inputs), "adapters": adapters}


def _terms(arguments: dict[str, Any]) -> int:
    """The terms of both matmuls, for every adapter, since adapters' outputs may overlap."""
    return int(arguments["x"].shape[1] + sum(len(adapter.down) for adapter in arguments["adapters"]))


add_low_rank.terms = _terms

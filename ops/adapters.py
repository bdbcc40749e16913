"""Low-rank adapters (LoRA), unmerged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .packing import check_query_starts, locate_tokens
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import TensorType, bind_dims, check_range

_TYPES = {
    "x": TensorType.parse("float[tokens, inputs]"),
    "down": TensorType.parse("T[rank, inputs]"),
    "up": TensorType.parse("T[outputs, rank]"),
}
_TABLES = {"spans": TensorType.parse("int64[choices, 2]"), "scales": TensorType.parse("float32[choices]")}


class LowRank(NamedTuple):
    """An adapter: `down` [rank, inputs] and `up` [outputs, rank], for the outputs from `column` on."""

    down: Tensor
    up: Tensor
    scale: float = 1.0
    column: int = 0


class RoutedLowRank(NamedTuple):
    """Several adapters that share `down` and `up`. Choice c has the ranks from spans[c, 0] up to spans[c, 1]."""

    down: Tensor
    up: Tensor
    spans: Tensor
    scales: Tensor  # [choices]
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
    _check_places(y, x, adapters)


def _check_places(y: Tensor, x: Tensor, adapters: Sequence[LowRank | RoutedLowRank]) -> None:
    for down, up, *_, column in adapters:
        bind_dims(_TYPES, {"x": x, "down": down, "up": up})
        if type(column) is not int or not 0 <= column <= y.shape[1] - len(up):
            raise ValueError(f"an adapter of {len(up)} outputs at column {column!r} does not fit y's {y.shape[1]}")


@add_low_rank.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    tokens, inputs = draw.size(0, draw.choice([3, 30])), draw.size(16, 200)
    adapters, end = [], 0
    for _ in range(draw.size(1, 3)):
        rank, outputs = draw.choice([1, 8, 13, 32, 40]), draw.size(1, 70)
        dtype = draw.choice([torch.float32, draw.dtype])
        down, up = draw.floats(rank, inputs, dtype=dtype, scale=inputs**-0.5), draw.floats(outputs, rank, dtype=dtype)
        adapters.append(LowRank(down, up, scale=draw.choice([1.0, 0.25]), column=end + draw.size(0, 2)))
        end = adapters[-1].column + outputs
    return {"y": draw.floats(tokens, end + draw.size(0, 2)), "x": draw.floats(tokens, inputs), "adapters": adapters}


def _terms(arguments: dict[str, Any]) -> int:
    """The terms of both matmuls, for every adapter, since adapters' outputs may overlap."""
    return int(arguments["x"].shape[1] + sum(len(adapter.down) for adapter in arguments["adapters"]))


@op(
    shapes={
        "y": "float[tokens, outputs]",
        "x": "float[tokens, inputs]",
        "choices": "int64[rows]",
        "query_starts": "int64[starts]",
    },
    mutates=["y"],
)
def add_routed_low_rank(
    y: Tensor, x: Tensor, adapters: Sequence[RoutedLowRank], choices: Tensor, query_starts: Tensor
) -> None:
    """As `add_low_rank`, but each row's tokens take the adapter of its choice, or none if that is negative.

    Ranks that are in no span may hold anything.
    """
    row, _, is_real = locate_tokens(query_starts, len(x))
    choice = choices[row]
    for down, up, spans, scales, column in adapters:
        ranks = torch.arange(len(down), device=x.device)
        by_choice = (spans[:, :1] <= ranks) & (ranks < spans[:, 1:])
        is_own = by_choice[choice.clamp(min=0)] & (is_real & (choice >= 0))[:, None]  # [tokens, ranks]
        low_rank = functional.linear(x.float(), down.float()).where(is_own, 0)
        update = functional.linear(low_rank, up.float().where(by_choice.any(0), 0))
        part = y[:, column : column + up.shape[0]]
        part.copy_(part + scales[choice.clamp(min=0), None] * update)


@add_routed_low_rank.check
def _check_routed(
    y: Tensor, x: Tensor, adapters: Sequence[RoutedLowRank], choices: Tensor, query_starts: Tensor
) -> None:
    if not isinstance(adapters, list | tuple) or not all(isinstance(each, RoutedLowRank) for each in adapters):
        raise TypeError("adapters must be a list of RoutedLowRank")
    _check_places(y, x, adapters)
    check_query_starts(query_starts, len(x), len(choices))
    for adapter in adapters:
        bind_dims(_TABLES, adapter._asdict())
        if x.is_cpu:
            check_range("choices", choices.clamp(min=0), 0, len(adapter.spans))
            check_range("spans", torch.cat([adapter.spans, adapter.spans.diff()], 1), 0, len(adapter.down) + 1)


@add_routed_low_rank.inputs
def _routed_inputs(draw: Draw) -> dict[str, Any]:
    arguments, count, rows = _inputs(draw), draw.size(1, 4), draw.size(1, 6)

    def routed(down: Tensor, up: Tensor, scale: float, column: int) -> RoutedLowRank:
        spans = draw.integers(count, 2, low=0, end=len(down) + 1).sort().values
        scales = draw.floats(count, dtype=torch.float32, scale=scale)
        return RoutedLowRank(down, up.T.contiguous().T if draw.flag() else up, draw.place(spans), scales, column)

    ends = draw.integers(rows, low=0, end=len(arguments["x"]) + 1).sort().values
    return arguments | {
        "adapters": [routed(*adapter) for adapter in arguments["adapters"]],
        "choices": draw.integers(rows, low=-1, end=count),
        "query_starts": draw.place(torch.cat([ends.new_zeros(1), ends])),
    }


add_low_rank.terms = add_routed_low_rank.terms = _terms

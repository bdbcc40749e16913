"""torch's sums and indexing, as ops that a traced step can replay natively. They are not public."""

import math
from typing import Any

import torch
from torch import Tensor

from .pointwise import DTYPES
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range


@op(shapes={"out": "float[a, b, c, kept]", "x": "float[a, b, c, width]"}, mutates=["out"], sums_over="width")
def reduce_rows(out: Tensor, kind: str, x: Tensor) -> None:
    """Write the "sum", "mean" or "softmax" along x's last dim. Works in float32; rounds once."""
    if kind == "softmax":
        out.copy_(x.float().softmax(-1))
    elif kind == "mean":
        out.copy_(x.float().mean(-1, keepdim=True))
    else:
        out.copy_(x.float().sum(-1, keepdim=True))


@reduce_rows.check
def _check_kind(out: Tensor, kind: str, x: Tensor) -> None:
    if not x.shape[3] or out.shape[3] != {"sum": 1, "mean": 1, "softmax": x.shape[3]}.get(kind):
        raise ValueError(f"{kind!r} of rows of {x.shape[3]} does not give rows of {out.shape[3]}")


@reduce_rows.inputs
def _reduce_inputs(draw: Draw) -> dict[str, Any]:
    kind, x = draw.choice(["sum", "mean", "softmax"]), draw.floats(*_draw_outer_dims(draw), draw.size(1, 300))
    out = draw.floats(*x.shape[:3], x.shape[3] if kind == "softmax" else 1, dtype=draw.choice([x.dtype, torch.float32]))
    return {"out": out, "kind": kind, "x": x}


@op(shapes={"indices": "int64[a, b, c]"}, mutates=["out"], exact=True)
def take_rows(out: Tensor, table: Tensor, indices: Tensor) -> None:
    """Write table[indices]."""
    out.copy_(table[indices])


@op(shapes={"indices": "int64[a, b, c]"}, mutates=["table"], exact=True)
def put_rows(table: Tensor, indices: Tensor, values: Tensor) -> None:
    """table[indices] = values."""
    table[indices] = values


@take_rows.check
def _check_rows(rows: Tensor, table: Tensor, indices: Tensor) -> None:
    if table.ndim != 2 or rows.shape != (*indices.shape, table.shape[1]) or rows.dtype != table.dtype:
        raise ValueError("each index needs a row of the table's width and dtype")
    check_range("indices", indices, 0, len(table))


put_rows.check(lambda table, indices, values: _check_rows(values, table, indices))


def _draw_outer_dims(draw: Draw) -> tuple[int, int, int]:
    return draw.size(1, 2), draw.size(1, 3), draw.size(0, 3)


def _draw_indexing(draw: Draw, name_of_rows: str) -> dict[str, Any]:
    shape, width, dtype = _draw_outer_dims(draw), draw.size(1, 40), draw.choice(DTYPES)
    indices = draw.permutation(20)[: math.prod(shape)].view(shape)
    return {
        name_of_rows: draw.floats(*shape, width, scale=4).to(dtype),
        "table": draw.floats(20, width, scale=4).to(dtype),
        "indices": draw.place(indices),
    }


take_rows.inputs(lambda draw: _draw_indexing(draw, "out"))
put_rows.inputs(lambda draw: _draw_indexing(draw, "values"))

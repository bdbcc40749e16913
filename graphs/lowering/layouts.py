"""Gives tensors of any rank to the kernels, which take four dims."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphswitch.ops.pointwise import DTYPES, ON_FLOATS, ON_INTEGERS, map_elements
from graphswitch.ops.rows import put_rows, reduce_rows, take_rows
from graphswitch.ops.runtime.shapes import FLOATS

Strides = Sequence[int]
_UNVECTORISED = ("pow", "log", "sin", "cos", "softplus")  # whose kernels take one element at a time
_MAX_SCALARS = 2048  # past this many elements, torch's vector code beats a kernel that takes one at a time


class NoKernel(Exception):
    """The call is left to torch."""


class _Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each layout


def merged(shape: Sequence[int], layouts: Sequence[Strides], rank: int) -> tuple[list[int], list[list[int]]]:
    """The same elements in `rank` dims, in the order of the first layout's memory. Gives the shape and the strides."""
    dims: list[_Dim] = []
    for dim in sorted(range(len(shape)), key=lambda dim: -layouts[0][dim]):
        size, strides = shape[dim], tuple(layout[dim] for layout in layouts)
        continues_outer_dim = dims and dims[-1].strides == tuple(size * stride for stride in strides)
        if continues_outer_dim:
            dims[-1] = _Dim(dims[-1].size * size, strides)
        elif size != 1:
            dims.append(_Dim(size, strides))
    if len(dims) > rank:
        raise NoKernel
    dims = [_Dim(1, (1,) * len(layouts))] * (rank - len(dims)) + dims
    return [dim.size for dim in dims], [[dim.strides[i] for dim in dims] for i in range(len(layouts))]


def apply(out: Tensor, kind: str, *inputs: Any) -> Tensor:
    """Fill `out` with a pointwise op. The inputs are tensors that broadcast to out, or numbers."""
    has_floats = any(x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in (out, *inputs))
    if kind not in (ON_FLOATS if has_floats else ON_INTEGERS) or (kind in _UNVECTORISED and out.numel() > _MAX_SCALARS):
        raise NoKernel
    dtype = torch.float32 if has_floats else torch.int64
    given = [x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype, device=out.device) for x in inputs]
    tensors = [out, *(tensor.expand(out.shape) for tensor in given)]
    if any(tensor.dtype not in DTYPES for tensor in tensors):
        raise NoKernel
    if out.numel():
        shape, layouts = merged(out.shape, [tensor.stride() for tensor in tensors], rank=4)
        target, *sources = (tensor.as_strided(shape, strides) for tensor, strides in zip(tensors, layouts, strict=True))
        map_elements(target, kind, *sources)
    return out


def reduce(out: Tensor, kind: str, x: Tensor, dims: Sequence[int]) -> None:
    """Fill `out`, which has all of x's dims, with a sum, a mean or a softmax along `dims`."""
    along = sorted({dim % max(x.ndim, 1) for dim in dims})
    others = [dim for dim in range(x.ndim) if dim not in along]
    if not (x.numel() and x.ndim and {x.dtype, out.dtype} <= set(FLOATS)):
        raise NoKernel
    row_shape, row_layouts = merged([x.shape[dim] for dim in along], [[x.stride(dim) for dim in along]], rank=1)
    width, step = row_shape[0], row_layouts[0][0]
    if step != 1 and x.numel() > _MAX_SCALARS:  # torch sums whole rows at a time
        raise NoKernel
    outer_layouts = [[tensor.stride(dim) for dim in others] for tensor in (out, x)]
    shape, (out_strides, x_strides) = merged([x.shape[dim] for dim in others], outer_layouts, rank=3)
    target = out.as_strided([*shape, width if kind == "softmax" else 1], [*out_strides, out.stride(along[-1])])
    reduce_rows(target, kind, x.as_strided([*shape, width], [*x_strides, step]))


def move(
    dense: Tensor,
    indexed: Tensor,
    strides: Strides,
    indices: Sequence[tuple[int, Tensor]],
    *,
    wraps: bool = False,
    writes: bool = False,
) -> None:
    """Gather from `indexed` into `dense`, or if it `writes`, scatter the other way.

    `indexed` is viewed as a table of rows, and each row of `dense` gets the number of its row in that table.

    Args:
        strides: for each of dense's dims, the step in `indexed`, or 0 if only the indices vary along it.
        indices: each with the dim of `indexed` that it picks from. They have dense's rank, and broadcast to it.
        wraps: a negative index counts from the end.
    """
    if dense.dtype != indexed.dtype or dense.dtype not in DTYPES or not (dense.numel() and indexed.numel()):
        raise NoKernel
    # Whole rows move at once if no index varies along the last dim, and the table's rows would not overlap.
    has_rows = bool(dense.ndim and strides[-1]) and all(index.shape[-1] == 1 for _, index in indices)
    index_strides = [indexed.stride(dim) for dim, _ in indices]
    outer_strides = [stride if size > 1 else 0 for size, stride in zip(dense.shape[:-1], strides, strict=False)]
    row_stride = math.gcd(*index_strides, *outer_strides)
    if not has_rows or row_stride < dense.shape[-1] * strides[-1]:  # each element is then a row of its own
        dense, strides, row_stride = dense[..., None], [*strides, 1], 1
        indices = [(dim, index[..., None]) for dim, index in indices]

    # The part of each row number that follows from its position is a constant. Our ops add the indices' part.
    rows = torch.zeros(dense.shape[:-1], dtype=torch.int64, device=dense.device)
    for dim, size in enumerate(rows.shape):
        offsets = torch.arange(size, device=rows.device) * (strides[dim] // row_stride)
        rows += offsets.view(-1, *[1] * (rows.ndim - 1 - dim))
    last_row = int(rows.max())
    for (dim, index), stride in zip(indices, index_strides, strict=True):
        size, index = indexed.shape[dim], index[..., 0]
        lowest = -size if wraps else 0
        offsets = apply(rows.new_empty(index.shape), "index", index, lowest, size)  # which checks the bounds
        apply(offsets, "mul", offsets, stride // row_stride)
        rows = apply(torch.empty_like(rows), "add", rows, offsets)
        last_row += (size - 1) * (stride // row_stride)

    table = indexed.as_strided((last_row + 1, dense.shape[-1]), (row_stride, strides[-1]))
    shape, (rows_strides, dense_strides) = merged(rows.shape, [rows.stride(), dense.stride()[:-1]], rank=3)
    rows = rows.as_strided(shape, rows_strides)
    dense = dense.as_strided([*shape, dense.shape[-1]], [*dense_strides, dense.stride(-1)])
    if writes:
        put_rows(table, rows, dense)
    else:
        take_rows(dense, table, rows)

"""Gives tensors of any rank to the kernels, which take four dims."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphswitch.ops.pointwise import DTYPES, ON_FLOATS, ON_INTEGERS, map_elements
from graphswitch.ops.rows import put_rows, reduce_rows, take_rows

Strides = Sequence[int]
_SCALAR = ("pow", "log", "sin", "cos", "softplus")  # whose kernels take one element at a time
_MAX_SCALARS = 2048


class NoKernel(Exception):
    """The call is left to torch."""


def merged(shape: Sequence[int], layouts: Sequence[Strides], rank: int) -> tuple[list[int], list[list[int]]]:
    """The same elements in `rank` dims, in the order of the first layout's memory. Gives the shape and the strides."""
    dims: list[tuple[int, tuple[int, ...]]] = []
    for size, *steps in sorted(zip(shape, *layouts, strict=True), key=lambda dim: -dim[1]):
        if dims and dims[-1][1] == tuple(size * step for step in steps):
            dims[-1] = dims[-1][0] * size, tuple(steps)
        elif size != 1:
            dims.append((size, tuple(steps)))
    if len(dims) > rank:
        raise NoKernel
    dims = [(1, (1,) * len(layouts))] * (rank - len(dims)) + dims
    return [size for size, _ in dims], [[steps[i] for _, steps in dims] for i in range(len(layouts))]


def apply(out: Tensor, kind: str, *inputs: Any) -> Tensor:
    """The inputs are tensors that broadcast to out, or numbers."""
    has_floats = any(x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in (out, *inputs))
    if kind not in (ON_FLOATS if has_floats else ON_INTEGERS) or (kind in _SCALAR and out.numel() > _MAX_SCALARS):
        raise NoKernel
    dtype = torch.float32 if has_floats else torch.int64
    given = [x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype, device=out.device) for x in inputs]
    tensors = [out, *(tensor.expand(out.shape) for tensor in given)]
    if any(tensor.dtype not in DTYPES for tensor in tensors):
        raise NoKernel
    if out.numel():
        shape, layouts = merged(out.shape, [tensor.stride() for tensor in tensors], 4)
        target, *sources = (tensor.as_strided(shape, strides) for tensor, strides in zip(tensors, layouts, strict=True))
        map_elements(target, kind, *sources)
    return out


def reduce(out: Tensor, kind: str, x: Tensor, dims: Sequence[int]) -> None:
    """`out` has all of x's dims."""
    along = sorted({dim % max(x.ndim, 1) for dim in dims})
    others = [dim for dim in range(x.ndim) if dim not in along]
    if not (x.numel() and x.ndim and {x.dtype, out.dtype} <= set(DTYPES[:3])):
        raise NoKernel
    (width,), ((step,),) = merged([x.shape[dim] for dim in along], [[x.stride(dim) for dim in along]], 1)
    if step != 1 and x.numel() > _MAX_SCALARS:  # torch sums whole rows at a time
        raise NoKernel
    shape, layouts = merged([x.shape[dim] for dim in others], [[t.stride(d) for d in others] for t in (out, x)], 3)
    target = out.as_strided([*shape, width if kind == "softmax" else 1], [*layouts[0], out.stride(along[-1])])
    reduce_rows(target, kind, x.as_strided([*shape, width], [*layouts[1], step]))


def move(
    dense: Tensor,
    indexed: Tensor,
    strides: Strides,
    indices: Sequence[tuple[int, Tensor]],
    *,
    wraps: bool = False,
    writes: bool = False,
) -> None:
    """Fill `dense` from `indexed`, or the other way round.

    Args:
        strides: for each of dense's dims, the step in `indexed`, or 0 if only the indices vary along it.
        indices: each with the dim of `indexed` that it picks from. They have dense's rank, and broadcast to it.
        wraps: a negative index counts from the end.
    """
    if dense.dtype != indexed.dtype or dense.dtype not in DTYPES or not (dense.numel() and indexed.numel()):
        raise NoKernel
    has_rows = bool(dense.ndim and strides[-1]) and all(index.shape[-1] == 1 for _, index in indices)
    steps = [indexed.stride(dim) for dim, _ in indices]
    outer = [step if size > 1 else 0 for size, step in zip(dense.shape[:-1], strides, strict=False)]
    if not (has_rows and (unit := math.gcd(*steps, *outer)) >= dense.shape[-1] * strides[-1]):
        dense, strides, unit = dense[..., None], [*strides, 1], 1
        indices = [(dim, index[..., None]) for dim, index in indices]
    rows = torch.zeros(dense.shape[:-1], dtype=torch.int64, device=dense.device)
    for dim, size in enumerate(rows.shape):
        rows += (torch.arange(size, device=rows.device) * (strides[dim] // unit)).view(-1, *[1] * (rows.ndim - 1 - dim))
    last = int(rows.max())
    for (dim, index), step in zip(indices, steps, strict=True):
        size, index = indexed.shape[dim], index[..., 0]
        place = apply(rows.new_empty(index.shape), "index", index, -size * wraps, size)
        rows = apply(torch.empty_like(rows), "add", rows, apply(place, "mul", place, step // unit))
        last += (size - 1) * (step // unit)
    table = indexed.as_strided((last + 1, dense.shape[-1]), (unit, strides[-1]))
    shape, layouts = merged(rows.shape, [rows.stride(), dense.stride()[:-1]], 3)
    rows = rows.as_strided(shape, layouts[0])
    dense = dense.as_strided([*shape, dense.shape[-1]], [*layouts[1], dense.stride(-1)])
    put_rows(table, rows, dense) if writes else take_rows(dense, table, rows)

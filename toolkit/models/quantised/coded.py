"""Matrices that come quantised. Their codes and scales go into our layouts as they are, a few rows at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from graphswitch.graphs.memory import mmap_empty, release_heap
from graphswitch.models.parts import Decoder, Embedding, Linear, Mixture, Weights
from graphswitch.ops import Dense, Quantised
from graphswitch.ops.quantised import GROUP, MIDDLES, TILE, matrices_of
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.tiling import tile_codes

_CHUNK = 2**21  # weights at a time, which stay in the CPU's caches
_TILED = "codes", "scales", "steps"


class Codes(NamedTuple):
    """Some rows of a quantised matrix. The fields are as in `Quantised`, but not yet in tiles."""

    codes: Tensor  # uint8 [rows, inputs], or half as wide if they are `in_pairs`, as for `tile_codes`
    bits: int
    scales: Tensor  # [rows, blocks, 2], or float16 [rows, groups]
    steps: Tensor | None = None  # int8 [rows, groups, 2]
    span: int = 0
    order: Tensor | None = None
    in_pairs: bool = False

    def in_order(self, order: Tensor) -> "Codes":
        if self.span:
            return self._replace(order=order)
        lows = self.scales * (2 ** (self.bits - 1) - MIDDLES[self.bits])
        return self._replace(scales=torch.stack([self.scales, lows], -1), span=1, order=order)


class CodedMatrix:
    """A quantised matrix as a checkpoint stores it. Indexed as a tensor, it gives its values in float32."""

    name: str
    shape: tuple[int, ...]  # outputs and inputs
    dtype = torch.float32

    def rows(self, start: int, stop: int) -> Codes:
        """All of its rows have one form. Raises ValueError for what is stored wrongly."""
        raise NotImplementedError

    def __getitem__(self, box: tuple[slice, ...]) -> Tensor:
        weight = tiled(Rows(self, *box[0].indices(self.shape[0])[:2]))
        values = matrices_of(weight)[0, :, : self.shape[1]]
        order = getattr(weight, "order", None)
        return (values if order is None else values[:, order.argsort()])[(slice(None), *box[1:])]


class Rows(NamedTuple):
    matrix: CodedMatrix
    start: int
    stop: int

    @classmethod
    def of(cls, view: Tensor, matrix: CodedMatrix) -> "Rows | None":
        """The rows that a view of the matrix covers, or None unless it is a run of whole rows."""
        if view.ndim < 2 or view.shape[-2:].numel() != view.numel() or not view.numel():
            return None
        start, is_whole = int(view.storage_offset()) // matrix.shape[1], view.shape[-1] == matrix.shape[1]
        return cls(matrix, start, start + view.shape[-2]) if is_whole and view.is_contiguous() else None


def tiled(rows: Rows, device: torch.device | None = None) -> Quantised:
    (matrix, start, stop), whole = rows, dict[str, Tensor]()
    step, groups = max(_CHUNK // matrix.shape[1] // TILE, 1) * TILE, ceil_div(matrix.shape[1], GROUP)

    def place(name: str, shape: Sequence[int], like: Tensor) -> Tensor:
        if name not in whole:
            whole[name] = mmap_empty((ceil_div(stop - start, TILE), *shape), like.dtype, like.device, is_filled=True)
        return whole[name][(first - start) // TILE :][: step // TILE]

    for first in range(start, stop, step):
        c = matrix.rows(first, min(first + step, stop))
        spare = groups * GROUP // (1 + c.in_pairs) - c.codes.shape[1]
        codes = functional.pad(c.codes, (0, spare)) if spare else c.codes
        arguments = codes.contiguous(), place("codes", (groups, c.bits, 64), codes), c.in_pairs
        if tile_codes.kernels[0].run(*arguments) is NotImplemented:  # whatever the mode
            tile_codes.definition(*arguments)
        for name, part in (("scales", c.scales), ("steps", c.steps)):
            if part is not None:
                place(name, (*part.shape[1:], TILE), part).copy_(_across(part))
    if not all(map(math.isfinite, whole["scales"].aminmax())):
        raise ValueError(f"a scale of {matrix.name} is inf or nan")
    release_heap()
    tensors: Any = {name: tensor.to(device) for name, tensor in whole.items()}
    order = None if c.order is None else c.order.to(device)
    return Quantised(**tensors, outputs=stop - start, span=c.span, order=order)


def _across(part: Tensor) -> Tensor:
    """With the outputs of each tile in the last dim."""
    padding = (0, 0) * (part.ndim - 1) + (0, -len(part) % TILE)
    tiles: Tensor = (functional.pad(part, padding) if padding[-1] else part).unflatten(0, (-1, TILE))
    return tiles.movedim(1, -1)


Find = Callable[[Tensor], list[list[Rows]] | None]
"""The quantised rows that a view stands for, if any: for each part, such as gate and up, those of each expert."""


def with_coded(
    decoder: Decoder, find: Find, tile: Callable[[Rows], Quantised], fill: Callable[[Tensor], Tensor]
) -> Decoder:
    """The decoder with its quantised weights tiled. `fill` gives every other tensor, and any that no op takes tiled."""

    def weight(dense: Dense) -> Dense | Quantised:
        bias = None if dense.bias is None else fill(dense.bias)
        found = find(dense.matrix)
        return Dense(fill(dense.matrix), bias) if found is None else tile(found[0][0])._replace(bias=bias)

    def stacks(dense: Weights, parts: int) -> tuple[Weights, int]:
        found = [find(each.matrix) if isinstance(each, Dense) and each.bias is None else None for each in dense]
        if not all(found):
            return convert(dense), parts
        lists = [part for each in found for part in each or ()]
        return _stacked([list(map(tile, experts)) for experts in lists]), parts * len(lists) // len(dense)

    def convert(part: Any) -> Any:
        if isinstance(part, Linear):
            return Linear(tuple(map(weight, part.weights)), convert(part.adapters))
        if isinstance(part, Mixture):
            (up, parts), (down, _) = stacks(part.up, part.parts), stacks(part.down, 1)
            return by_fields(part._replace(up=(), down=()))._replace(up=up, down=down, parts=parts)
        found = isinstance(part, Embedding) and part.position_table is None and find(part[0])  # type: ignore[arg-type]
        if found and getattr(table := tile(found[0][0]), "order", None) is None:
            return by_fields(part._replace(table=None))._replace(table=table)
        return by_fields(part) if isinstance(part, tuple) else fill(part) if isinstance(part, Tensor) else part

    def by_fields(part: tuple[Any, ...]) -> Any:
        return getattr(part, "_make", tuple)(map(convert, part))

    converted: Decoder = convert(decoder)
    return converted


def _stacked(lists: Sequence[Sequence[Any]]) -> Weights:
    """One stack for each list if all can be; otherwise each expert stays a stack of its own."""

    def form(w: Any) -> object:
        own = [(tensor.shape, tensor.dtype) for name in _TILED if (tensor := getattr(w, name, None)) is not None]
        return id(w) if getattr(w, "order", None) is not None else (getattr(w, "span", 0), *own)

    if any(len(set(map(form, experts))) > 1 for experts in lists):
        return tuple(expert for experts in lists for expert in experts)
    return tuple(
        first._replace(
            **{
                n: torch.cat([getattr(w, n) for w in (first, *rest)])
                for n in _TILED
                if getattr(first, n, None) is not None
            }
        )
        if rest
        else first
        for first, *rest in lists
    )


def is_coded(part: Any) -> bool:
    """Whether any weight in a part of a decoder is quantised."""
    return isinstance(part, Quantised) or (isinstance(part, tuple) and any(map(is_coded, part)))

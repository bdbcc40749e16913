"""Matrices that a checkpoint holds quantised. Their codes and scales go into `Quantised` as they are, without loss."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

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


class Codes(NamedTuple):
    """Some rows of a quantised matrix. The fields are as in `Quantised`, but not yet in tiles."""

    codes: Tensor  # uint8 [rows, inputs], or half as wide if they are `in_pairs`, as for `tile_codes`
    bits: int
    scales: Tensor  # [rows, blocks, 2], or float16 [rows, groups]
    steps: Tensor | None = None  # int8 [rows, groups, 2]
    span: int = 0
    order: Tensor | None = None
    in_pairs: bool = False
    levels: tuple[int, ...] | None = None

    def in_order(self, order: Tensor) -> "Codes":
        """With its columns taken as being in that order, which only the affine form can hold."""
        if self.span:
            return self._replace(order=order)
        offsets = self.scales * (2 ** (self.bits - 1) - MIDDLES[self.bits])
        return self._replace(scales=torch.stack([self.scales, offsets], -1), span=1, order=order)


class CodedMatrix:
    """A quantised matrix as a checkpoint stores it. Indexed as a tensor, it gives its values in float32."""

    name: str
    shape: tuple[int, ...]  # outputs and inputs
    dtype = torch.float32

    def rows(self, start: int, stop: int) -> Codes:
        """All of a matrix's rows have one form. Raises ValueError for what is stored wrongly."""
        raise NotImplementedError

    def __getitem__(self, box: tuple[slice, ...]) -> Tensor:
        start, stop, _ = box[0].indices(self.shape[0])
        weight = tiled(Rows(self, start, stop))
        values = matrices_of(weight)[0, :, : self.shape[1]]
        if weight.order is not None:
            values = values[:, weight.order.argsort()]
        return values[(slice(None), *box[1:])]


class Rows(NamedTuple):
    matrix: CodedMatrix
    start: int
    stop: int

    @classmethod
    def of(cls, view: Tensor, matrix: CodedMatrix) -> "Rows | None":
        """The rows that a view of the matrix covers, or None unless it is a run of whole rows."""
        if view.ndim < 2 or view.shape[-2:].numel() != view.numel() or not view.numel():
            return None
        inputs = matrix.shape[1]
        if view.shape[-1] != inputs or not view.is_contiguous():
            return None
        start = int(view.storage_offset()) // inputs
        return cls(matrix, start, start + view.shape[-2])


def tiled(rows: Rows, device: torch.device | None = None) -> Quantised:
    """The rows as a `Quantised`. They are read a chunk at a time, so that no second whole copy is ever held."""
    matrix, start, stop = rows
    chunk_tiles = max(_CHUNK // matrix.shape[1] // TILE, 1)
    groups = ceil_div(matrix.shape[1], GROUP)
    whole: dict[str, Tensor] = {}  # codes, scales and perhaps steps

    def destination(name: str, first_row: int, tile_shape: Sequence[int], like: Tensor) -> Tensor:
        """Where a chunk goes. The first chunk shows the shapes and dtypes, so the tensors are made then."""
        if name not in whole:
            shape = ceil_div(stop - start, TILE), *tile_shape
            whole[name] = mmap_empty(shape, like.dtype, like.device, is_filled=True)
        first_tile = (first_row - start) // TILE
        return whole[name][first_tile : first_tile + chunk_tiles]

    for first in range(start, stop, chunk_tiles * TILE):
        chunk = matrix.rows(first, min(first + chunk_tiles * TILE, stop))
        padding = groups * GROUP // (2 if chunk.in_pairs else 1) - chunk.codes.shape[1]
        codes = (functional.pad(chunk.codes, (0, padding)) if padding else chunk.codes).contiguous()
        tiles = destination("codes", first, (groups, chunk.bits, 64), like=codes)
        if tile_codes.kernels[0].run(codes, tiles, chunk.in_pairs) is NotImplemented:  # the kernel, whatever the mode
            tile_codes.definition(codes, tiles, chunk.in_pairs)
        for name, part in (("scales", chunk.scales), ("steps", chunk.steps)):
            if part is not None:
                destination(name, first, (*part.shape[1:], TILE), like=part).copy_(_outputs_last(part))
    if not all(map(math.isfinite, whole["scales"].aminmax())):
        raise ValueError(f"a scale of {matrix.name} is inf or nan")
    release_heap()
    return Quantised(
        codes=whole["codes"].to(device),
        scales=whole["scales"].to(device),
        outputs=stop - start,
        steps=whole["steps"].to(device) if "steps" in whole else None,
        span=chunk.span,
        order=None if chunk.order is None else chunk.order.to(device),
        levels=None if chunk.levels is None else torch.tensor(chunk.levels, dtype=torch.int8, device=device or "cpu"),
    )


def _outputs_last(part: Tensor) -> Tensor:
    """From [rows, ...] to [tiles, ..., 16], padded to whole tiles."""
    if missing_rows := -len(part) % TILE:
        part = functional.pad(part, (0, 0) * (part.ndim - 1) + (0, missing_rows))
    tiles: Tensor = part.unflatten(0, (-1, TILE))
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

    def expert_stacks(weights: Weights, parts: int) -> tuple[Weights, int]:
        """The new weights and their number of parts. One view may hold several parts, as a fused gate and up does."""
        found = [find(each.matrix) if isinstance(each, Dense) and each.bias is None else None for each in weights]
        if not all(found):
            return convert(weights), parts
        by_part = [experts for each in found for experts in each or ()]
        return _stacked([list(map(tile, experts)) for experts in by_part]), parts * len(by_part) // len(weights)

    def embedding_table(embedding: Embedding) -> Quantised | None:
        """None unless `quantised_embedding` can take it."""
        if embedding.position_table is not None or not (found := find(cast(Tensor, embedding.table))):
            return None
        table = tile(found[0][0])
        return table if table.order is None else None

    def convert(part: Any) -> Any:
        if isinstance(part, Linear):
            return Linear(tuple(map(weight, part.weights)), convert(part.adapters))
        if isinstance(part, Mixture):
            up, parts = expert_stacks(part.up, part.parts)
            down, _ = expert_stacks(part.down, 1)
            return convert_fields(part._replace(up=(), down=()))._replace(up=up, down=down, parts=parts)
        if isinstance(part, Embedding) and (table := embedding_table(part)) is not None:
            return convert_fields(part._replace(table=None))._replace(table=table)  # type: ignore[arg-type]
        if isinstance(part, tuple):
            return convert_fields(part)
        return fill(part) if isinstance(part, Tensor) else part

    def convert_fields(part: tuple[Any, ...]) -> Any:
        make = getattr(part, "_make", tuple)  # a named tuple keeps its class
        return make(map(convert, part))

    converted: Decoder = convert(decoder)
    return converted


def _stacked(by_part: Sequence[Sequence[Quantised]]) -> Weights:
    """One stack for each part's experts, if every part allows it. Otherwise each expert stays a stack of its own."""
    if all(map(_can_stack, by_part)):
        return tuple(map(_stack, by_part))
    return tuple(expert for experts in by_part for expert in experts)


def _can_stack(experts: Sequence[Quantised]) -> bool:
    """A stack has one form, and one order for all of its matrices."""

    def form(w: Quantised) -> object:
        levels = None if w.levels is None else tuple(w.levels.tolist())
        return (
            w.span,
            levels,
            *((tensor.shape, tensor.dtype) for tensor in (w.codes, w.scales, w.steps) if tensor is not None),
        )

    return len(experts) == 1 or (all(w.order is None for w in experts) and len(set(map(form, experts))) == 1)


def _stack(experts: Sequence[Quantised]) -> Quantised:
    if len(experts) == 1:
        return experts[0]
    steps = [w.steps for w in experts if w.steps is not None]
    return experts[0]._replace(
        codes=torch.cat([w.codes for w in experts]),
        scales=torch.cat([w.scales for w in experts]),
        steps=torch.cat(steps) if steps else None,
    )


def has_quantised_weights(part: Any) -> bool:
    """Whether any weight in a part of a decoder is quantised."""
    return isinstance(part, Quantised) or (isinstance(part, tuple) and any(map(has_quantised_weights, part)))

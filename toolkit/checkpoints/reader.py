"""Reads from a checkpoint just those parts that views of a model on the meta device stand for."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from graphswitch.models import internals
from graphswitch.models.quantised.coded import CodedMatrix, Rows

from .stored import Stored

# Quantisers store each expert apart, even where the original has stacks.
_ONE_EXPERT = re.compile(r"(?P<owner>.*\.experts)\.(?P<index>\d+)\.(?P<kind>gate|up|down)_proj\.weight")


class Tile(NamedTuple):
    """A stored tensor, and its place in a weight. transformers stacks some weights from several."""

    key: str
    start: tuple[int, ...]
    shape: tuple[int, ...]  # with the weight's number of dims

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.start, self.shape, strict=True))


class Checkpoint:
    """Stored tensors, by their keys."""

    def __init__(self, stored: Mapping[str, Stored]) -> None:
        self.stored = dict(stored)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the first floating tensor."""
        plain = (each.dtype for each in self.stored.values() if not isinstance(each, CodedMatrix))
        return next(filter(_is_floating, plain), torch.float32)

    def adjust(self, model: Any) -> None:
        """Apply the settings that a config cannot express, to a model whose weights have no values yet."""

    def tiles_for(self, model: Any) -> dict[str, list[Tile]]:
        """The stored tensors that make up each of the model's weights, by transformers' own renaming rules."""
        rules, weights = internals.get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, internals.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, internals.WeightConverter)]
        tiles = defaultdict(list)
        for key, stored in self.stored.items():
            name, pattern = internals.rename_source_key(key, renamings, converters, model.base_model_prefix, weights)
            if name not in weights and key in weights:
                name, pattern = key, None
            shape = stored.shape
            if name not in weights and (expert := _ONE_EXPERT.fullmatch(name)) and len(shape) == 2:
                stack = "down_proj" if expert["kind"] == "down" else "gate_up_proj"
                start = int(expert["index"]), shape[0] if expert["kind"] == "up" else 0, 0
                tiles[f"{expert['owner']}.{stack}"].append(Tile(key, start, (1, *shape)))
            elif pattern is None:
                tiles[name].append(Tile(key, (0,) * len(shape), shape))
            else:
                converter = next(each for each in converters if pattern in each.source_patterns)
                tiles[name].append(_expert_tile(key, shape, converter, pattern))
        return dict(tiles)

    def read(self, key: str, box: Sequence[slice]) -> Tensor:
        stored = self.stored[key]
        is_mxfp4 = stored.dtype == torch.uint8 and key.endswith(("_blocks", "_scales"))
        if not _is_floating(stored.dtype) and not is_mxfp4:
            kind = str(stored.dtype).removeprefix("torch.")
            raise ValueError(f"{key} is stored as {kind}, which its config does not explain")
        return stored[tuple(box[-len(stored.shape) :])]


class Reader:
    """Gives values to views of a model's weights. Equal views, as of tied weights, get one tensor."""

    def __init__(self, checkpoint: Checkpoint, model: Any, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        tiles, weights = checkpoint.tiles_for(model), model.state_dict()
        self.unexpected = sorted(tiles.keys() - weights.keys())
        self._sources: dict[UntypedStorage, tuple[torch.Size, list[Tile]]] = {}
        for name in weights.keys() & tiles.keys():
            _check_cover(name, weights[name].shape, tiles[name])
            self._sources[weights[name].untyped_storage()] = weights[name].shape, tiles[name]
        self.missing = sorted(name for name, each in weights.items() if each.untyped_storage() not in self._sources)
        self._read: dict[Hashable, Tensor] = {}

    def __call__(self, view: Tensor) -> Tensor:
        if not view.is_meta:
            return view.to(self._device)
        if view.untyped_storage() not in self._sources:
            raise ValueError("its description computes a tensor from the weights, so it cannot be read in parts")
        key = view.untyped_storage(), view.storage_offset(), view.shape, view.stride()
        if key not in self._read:
            self._read[key] = self._values(view)
        return self._read[key]

    def coded_rows(self, view: Tensor) -> list[list[Rows]] | None:
        """The quantised rows that a view stands for, as `coded.Find` describes them."""
        if not view.is_meta or view.untyped_storage() not in self._sources:
            return None
        shape, tiles = self._sources[view.untyped_storage()]
        parts: defaultdict[int, list[Rows]] = defaultdict(list)  # the experts' gates, and their ups, by first row
        for tile in sorted(tiles, key=lambda tile: tile.start):
            if not isinstance(matrix := self._checkpoint.stored[tile.key], CodedMatrix):
                return None
            if len(tile.shape) == 2:
                return [[rows]] if (rows := Rows.of(view, matrix)) else None
            parts[tile.start[1]].append(Rows(matrix, 0, matrix.shape[0]))
        return list(parts.values()) if view.shape == shape and view.is_contiguous() else None

    def _values(self, view: Tensor) -> Tensor:
        """Read the box of the weight that the view covers, from each tile that overlaps the box."""
        shape, tiles = self._sources[view.untyped_storage()]
        first_offset = int(view.storage_offset())
        extent = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        box_start = _unravel(first_offset, shape)
        box_stop = [index + 1 for index in _unravel(first_offset + extent, shape)]
        sizes = [stop - start for start, stop in zip(box_start, box_stop, strict=True)]
        if math.prod(sizes) != view.numel():  # the view has gaps, as some rows of each head do
            return torch.stack([self._values(part) for part in view.unbind()])
        box = torch.empty(sizes, dtype=view.dtype, device=self._device)
        for tile in tiles:
            starts, stops = list(map(max, box_start, tile.start)), list(map(min, box_stop, tile.stop))
            if all(start < stop for start, stop in zip(starts, stops, strict=True)):
                values = self._checkpoint.read(tile.key, _slices(starts, stops, origin=tile.start))
                box[_slices(starts, stops, origin=box_start)] = values
        # The view may be transposed: each of its strides is a step along one of the weight's dims.
        strides = []
        for view_stride in view.stride():
            steps = _unravel(view_stride, shape)
            strides.append(sum(count * stride for count, stride in zip(steps, box.stride(), strict=True)))
        return box.as_strided(view.shape, strides)


def _slices(starts: Sequence[int], stops: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(starts, stops, origin, strict=True))


def _is_floating(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1


def _expert_tile(key: str, shape: tuple[int, ...], converter: Any, pattern: str) -> Tile:
    """Experts are stacked by their number, and each one's gate and up then joined by outputs."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    numbers = re.findall(r"\.(\d+)\.", key)
    if not numbers or len(shape) != 2 or steps != [("MergeModulelist", 0), ("Concatenate", 1)][: len(steps)]:
        raise ValueError(f"transformers converts {key} while loading, so it cannot be read in parts")
    expert, first_row = int(numbers[-1]), converter.source_patterns.index(pattern) * shape[0]
    return Tile(key, start=(expert, first_row, 0), shape=(1, *shape))


def _check_cover(name: str, shape: torch.Size, tiles: Sequence[Tile]) -> None:
    stops_by_dim = zip(*(tile.stop for tile in tiles), strict=True)
    if tuple(map(max, stops_by_dim)) != shape or sum(math.prod(tile.shape) for tile in tiles) != shape.numel():
        raise ValueError(f"what it has for {name} does not make the shape that its config gives, {list(shape)}")


def _unravel(offset: int, shape: Sequence[int]) -> list[int]:
    """The index of the element at that offset in a contiguous tensor."""
    index = []
    for size in reversed(shape[1:]):
        offset, place = divmod(offset, size)
        index.append(place)
    return [offset, *reversed(index)]

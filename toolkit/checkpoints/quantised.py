"""Weight-only quantised checkpoints in safetensors: compressed-tensors, GPTQ and AWQ."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphswitch.models.quantised.coded import CodedMatrix
from graphswitch.models.quantised.compressed_tensors import PARTS, CompressedMatrix, checked_schemes
from graphswitch.models.quantised.zero_points import GroupedMatrix, unpacked
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.shapes import FLOATS

from .files import optional_file
from .stored import Stored

METHODS = "compressed-tensors", "gptq", "awq"
_TRANSPOSED_PARTS = "qweight", "qzeros", "scales", "g_idx"
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of a word's eight outputs


class GptqMatrix(GroupedMatrix):
    """A word of codes holds several inputs of one output, and a word of zero points those of several outputs."""

    _OUTPUTS_IN_WORDS = False

    def __init__(self, name: str, parts: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self.name, self._parts, self.bits, self._config = name, parts, config["bits"], config
        if len(stored := parts["qweight"].shape) != 2 or not all(stored):
            raise ValueError(f"{name} is quantised, but is no matrix")
        each = 32 // self.bits
        self.shape = (stored[1] * each, stored[0]) if self._OUTPUTS_IN_WORDS else (stored[1], stored[0] * each)
        self.group = group if (group := config.get("group_size", 128)) > 0 else self.shape[1]
        self.expect("qweight", parts["qweight"], stored, torch.int32)
        self.expect("scales", parts.get("scales"), (self.groups, self.shape[0]), *FLOATS)
        self.expect("qzeros", parts.get("qzeros"), (self.groups, ceil_div(self.shape[0], each)), torch.int32)
        if "g_idx" in parts or config.get("desc_act"):
            self.group_of = parts.get("g_idx")
            self.expect("g_idx", self.group_of, self.shape[1:], torch.int32, torch.int64)
        self._words: Tensor | None = None

    def words(self, start: int, stop: int) -> Tensor | None:
        return self._columns(stop)[:, start:stop].T

    def _columns(self, stop: int) -> Tensor:
        """Its rows are the file's columns, so the whole is read, and held until the last of them."""
        words: Tensor = self._parts["qweight"][:] if self._words is None else self._words
        self._words = words if stop < self.shape[0] else None
        return words

    def scales(self) -> Tensor:
        scales: Tensor = self._parts["scales"][:].T
        return scales

    def zero_points(self) -> Tensor:
        """The first version of the format stores each less one, with borrows from its neighbour in the word.

        A symmetric layer's are all the middle code, and tools store that in either version without saying which.
        """
        stored, middle = unpacked(self._parts["qzeros"][:], self.bits).T[: self.shape[0]], 2 ** (self.bits - 1)
        if self._config.get("sym", True) and any((stored == each).all() for each in (middle - 1, middle)):
            return torch.full_like(stored, middle)
        ones = 0 if _format_of(self._config) == "gptq_v2" else (2**32 - 1) // (2**self.bits - 1)
        return unpacked(self._parts["qzeros"][:] + ones, self.bits).T[: self.shape[0]]


class AwqMatrix(GptqMatrix):
    """A word of codes, too, holds several outputs: the even ones, and then the odd."""

    _OUTPUTS_IN_WORDS = True

    def words(self, start: int, stop: int) -> None:
        return None

    def codes(self, start: int, stop: int) -> Tensor:
        return self._rows_of(self._columns(stop), start, stop)

    def _rows_of(self, words: Tensor, start: int, stop: int) -> Tensor:
        each = 32 // self.bits
        codes: Tensor = unpacked(words[:, start // each : ceil_div(stop, each)], self.bits).unflatten(1, (-1, each))
        return codes.permute(1, 2, 0)[:, _AWQ_PLACES].flatten(0, 1)[start % each :][: stop - start]

    def zero_points(self) -> Tensor:
        return self._rows_of(self._parts["qzeros"][:], 0, self.shape[0])


def with_matrices(tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> dict[str, Stored]:
    """Each quantised layer's tensors become one, under its weight's name. Raises ValueError for what we lack."""
    read, names = _reader_for(config)
    stored = dict(tensors)
    for layer, _, part in (key.rpartition(".") for key in tensors):
        if part in ("qweight", "weight_packed") or (
            part == "weight" and tensors[f"{layer}.weight"].dtype == torch.int8
        ):
            parts = {name: stored.pop(f"{layer}.{name}") for name in names if f"{layer}.{name}" in stored}
            stored[f"{layer}.weight"] = read(layer, parts)
        elif part == "weight" and f"{layer}.weight_scale" in tensors:
            raise ValueError(f"{layer} has scales, but its weight is not stored in integers")
    return stored


def with_side_file(name: str | os.PathLike[str], config: Mapping[str, Any]) -> dict[str, Any]:
    """GPTQ's tools write their settings twice, and the copy in config.json may lack some."""
    file = optional_file(name, "quantize_config.json") if config.get("quant_method") == "gptq" else None
    beside = {} if file is None else json.loads(Path(file).read_bytes())
    for key in ("bits", "group_size", "sym", "checkpoint_format"):
        if key in config and beside.get(key, config[key]) != config[key]:
            raise ValueError(f"its {key} is {config[key]} in config.json, but {beside[key]} in quantize_config.json")
    return {**beside, **config}


def _reader_for(config: Mapping[str, Any]) -> tuple[Callable[[str, Mapping[str, Any]], CodedMatrix], Sequence[str]]:
    if (method := config.get("quant_method")) == "compressed-tensors":
        for name in ("kv_cache_scheme", "transform_config", "sparsity_config"):
            if config.get(name) and config[name].get("format") != "dense":
                raise ValueError(f"compressed-tensors with a {name} is not supported")
        return partial(CompressedMatrix, schemes=checked_schemes(config["config_groups"].values())), PARTS
    layouts, widths = (("gptq", "gptq_v2"), (4, 8)) if method == "gptq" else (("gemm",), (4,))
    if _format_of(config) not in layouts or config.get("bits") not in widths:
        kind = f"{str(method).upper()} with {config.get('bits')} bits in the format {_format_of(config)}"
        raise ValueError(f"{kind} is not supported; {' or '.join(map(str, widths))} bits in {' or '.join(layouts)} are")
    for name in ("dynamic", "rotation", "adapter"):
        if config.get(name):
            raise ValueError(f"{str(method).upper()} with the setting {name} is not supported")
    return partial(GptqMatrix if method == "gptq" else AwqMatrix, config=config), _TRANSPOSED_PARTS


def _format_of(config: Mapping[str, Any]) -> str:
    if config.get("quant_method") == "awq":
        return str(config.get("version") or config.get("format") or "gemm").lower()
    given = config.get("checkpoint_format") or config.get("format")
    return "marlin" if config.get("is_marlin_format") else str(given or "gptq").lower()

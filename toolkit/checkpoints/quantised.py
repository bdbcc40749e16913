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
_GPTQ_AND_AWQ_PARTS = "qweight", "qzeros", "scales", "g_idx"
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its word


class GptqMatrix(GroupedMatrix):
    """An int32 word of `qweight` packs several inputs of one output. A word of `qzeros` packs several outputs."""

    _OUTPUTS_IN_WORDS = False

    def __init__(self, name: str, parts: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self.name, self.bits = name, config["bits"]
        self._parts, self._config = parts, config
        packed_shape = parts["qweight"].shape
        if len(packed_shape) != 2 or 0 in packed_shape:
            raise ValueError(f"{name} is quantised, but is no matrix")
        pack_factor = 32 // self.bits
        inputs, outputs = packed_shape
        if self._OUTPUTS_IN_WORDS:
            outputs *= pack_factor
        else:
            inputs *= pack_factor
        self.shape = outputs, inputs
        group_size = config.get("group_size", 128)
        self.group = group_size if group_size > 0 else inputs
        self.expect("qweight", parts["qweight"], packed_shape, torch.int32)
        self.expect("scales", parts.get("scales"), (self.groups, outputs), *FLOATS)
        self.expect("qzeros", parts.get("qzeros"), (self.groups, ceil_div(outputs, pack_factor)), torch.int32)
        if "g_idx" in parts or config.get("desc_act"):
            self.group_of = parts.get("g_idx")
            self.expect("g_idx", self.group_of, (inputs,), torch.int32, torch.int64)
        self._words: Tensor | None = None

    def words(self, start: int, stop: int) -> Tensor | None:
        return self._qweight(stop)[:, start:stop].T

    def _qweight(self, stop: int) -> Tensor:
        """The matrix's rows are the file's columns, so all of `qweight` is read, and held until the last row."""
        words: Tensor = self._parts["qweight"][:] if self._words is None else self._words
        self._words = words if stop < self.shape[0] else None
        return words

    def scales(self) -> Tensor:
        scales: Tensor = self._parts["scales"][:].T
        return scales

    def zero_points(self) -> Tensor:
        """GPTQ v1 stores each zero point minus one, subtracted over the whole word, so a field may have borrowed.

        A symmetric layer's are all the middle code, and tools store that in either version without saying which.
        """
        words, outputs, middle = self._parts["qzeros"][:], self.shape[0], 2 ** (self.bits - 1)
        stored = unpacked(words, self.bits).T[:outputs]
        if self._config.get("sym", True) and ((stored == middle - 1).all() or (stored == middle).all()):
            return torch.full_like(stored, middle)
        if _format_of(self._config) == "gptq_v2":
            return stored
        one_in_each_field = (2**32 - 1) // (2**self.bits - 1)
        return unpacked(words + one_in_each_field, self.bits).T[:outputs]


class AwqMatrix(GptqMatrix):
    """A word of `qweight` or `qzeros` packs several outputs: the even ones, and then the odd."""

    _OUTPUTS_IN_WORDS = True

    def words(self, start: int, stop: int) -> None:
        return None

    def codes(self, start: int, stop: int) -> Tensor:
        return self._rows_of(self._qweight(stop), start, stop)

    def _rows_of(self, words: Tensor, start: int, stop: int) -> Tensor:
        pack_factor = 32 // self.bits
        covering = words[:, start // pack_factor : ceil_div(stop, pack_factor)]
        codes: Tensor = unpacked(covering, self.bits).unflatten(1, (-1, pack_factor))  # [inputs, words, pack_factor]
        rows = codes.permute(1, 2, 0)[:, _AWQ_ORDER].flatten(0, 1)
        return rows[start % pack_factor :][: stop - start]

    def zero_points(self) -> Tensor:
        return self._rows_of(self._parts["qzeros"][:], 0, self.shape[0])


def with_matrices(tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> dict[str, Stored]:
    """Each quantised layer's tensors become one, under its weight's name. Raises ValueError for unsupported schemes."""
    new_matrix, part_names = _reader_for(config)
    stored = dict(tensors)
    for key, tensor in tensors.items():
        layer, _, part = key.rpartition(".")
        if part in ("qweight", "weight_packed") or (part == "weight" and tensor.dtype == torch.int8):
            parts = {name: stored.pop(f"{layer}.{name}") for name in part_names if f"{layer}.{name}" in stored}
            stored[f"{layer}.weight"] = new_matrix(layer, parts)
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
    """A function that makes a matrix of a layer's name and tensors, and the names of those tensors."""
    if (method := config.get("quant_method")) == "compressed-tensors":
        for name in ("kv_cache_scheme", "transform_config", "sparsity_config"):
            if config.get(name) and config[name].get("format") != "dense":
                raise ValueError(f"compressed-tensors with a {name} is not supported")
        return partial(CompressedMatrix, schemes=checked_schemes(config["config_groups"].values())), PARTS
    layouts = ["gptq", "gptq_v2"] if method == "gptq" else ["gemm"]
    widths = [4, 8] if method == "gptq" else [4]
    if _format_of(config) not in layouts or config.get("bits") not in widths:
        kind = f"{str(method).upper()} with {config.get('bits')} bits in the format {_format_of(config)}"
        raise ValueError(f"{kind} is not supported; {' or '.join(map(str, widths))} bits in {' or '.join(layouts)} are")
    for name in ("dynamic", "rotation", "adapter"):
        if config.get(name):
            raise ValueError(f"{str(method).upper()} with the setting {name} is not supported")
    return partial(GptqMatrix if method == "gptq" else AwqMatrix, config=config), _GPTQ_AND_AWQ_PARTS


def _format_of(config: Mapping[str, Any]) -> str:
    if config.get("quant_method") == "awq":
        return str(config.get("version") or config.get("format") or "gemm").lower()
    if config.get("is_marlin_format"):
        return "marlin"
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()

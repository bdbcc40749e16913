"""Weight-only quantised checkpoints in safetensors: compressed-tensors, GPTQ and AWQ."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphswitch.models.quantised.coded import CodedMatrix
from graphswitch.models.quantised.compressed_tensors import PARTS, CompressedMatrix, checked_schemes
from graphswitch.models.quantised.zero_points import GroupedMatrix, unpacked
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.shapes import FLOATS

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
        has_matrices = all(part in parts and len(parts[part].shape) == 2 for part in ("scales", "qzeros"))
        is_dynamic = bool(config.get("dynamic")) and has_matrices  # layers may differ, and their tensors show how
        if is_dynamic and not self._OUTPUTS_IN_WORDS:
            self.bits = 32 * parts["qzeros"].shape[1] // packed_shape[1]
            if self.bits not in (4, 8):
                raise ValueError(f"{name} has {self.bits} bits, which is not supported; 4 and 8 are")
        pack_factor = 32 // self.bits
        inputs, outputs = packed_shape
        if self._OUTPUTS_IN_WORDS:
            outputs *= pack_factor
        else:
            inputs *= pack_factor
        self.shape = outputs, inputs
        group_size = config.get("group_size", 128)
        self.group = group_size if group_size > 0 else inputs
        if is_dynamic and (groups := parts["scales"].shape[0]) not in (0, ceil_div(inputs, self.group)):
            self.group = 1 << (ceil_div(inputs, groups) - 1).bit_length() if groups > 1 else inputs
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
    by_layer = [each for each in (config.get("dynamic") or {}).values() if isinstance(each, Mapping)]
    for name in ("rotation", "adapter"):
        if any(each.get(name) for each in (config, *by_layer)):
            raise ValueError(f"{str(method).upper()} with the setting {name} is not supported")
    return partial(GptqMatrix if method == "gptq" else AwqMatrix, config=config), _GPTQ_AND_AWQ_PARTS


def _format_of(config: Mapping[str, Any]) -> str:
    if config.get("quant_method") == "awq":
        return str(config.get("version") or config.get("format") or "gemm").lower()
    if config.get("is_marlin_format"):
        return "marlin"
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()

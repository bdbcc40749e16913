"""The compressed-tensors format, for weights of 4 or 8 bits, in a checkpoint or in a loaded model."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.checksum import checksums
from graphswitch.models.parts import Decoder
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.shapes import FLOATS

from .coded import Rows, tiled, with_coded
from .copies import cached_copy
from .zero_points import GroupedMatrix, unpacked

PARTS = "weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"
_WRAPPERS = "ct_decompress_hook", "quantized_forward"


def checked_schemes(groups: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The weights' scheme in each of a config's groups. Raises ValueError for one that is not supported."""
    schemes = []
    for group in groups:
        weights = group.get("weights") or {}
        kind, strategy = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", weights.get("strategy")
        if group.get("input_activations") or group.get("output_activations"):
            raise ValueError(f"compressed-tensors with {kind} weights and quantised activations is not supported")
        if kind not in ("int4", "int8") or strategy not in ("group", "channel", "tensor", None):
            raise ValueError(
                f"compressed-tensors with {kind} weights by {strategy} is not supported; int4 and int8 are"
            )
        schemes.append(weights)
    return schemes


class CompressedMatrix(GroupedMatrix):
    """`parts` are its tensors, by the names in PARTS. Their shapes say which of the schemes is its own."""

    def __init__(self, name: str, parts: Mapping[str, Any], schemes: Sequence[Mapping[str, Any]]) -> None:
        self.name, self.parts = name, parts
        self._is_packed = "weight_packed" in parts  # into int32 words; otherwise the codes are int8
        self.stored = parts.get("weight_packed", parts.get("weight"))
        if self._is_packed:
            self.expect("weight_shape", parts.get("weight_shape"), (2,), torch.int64, torch.int32)
        self.shape = tuple(parts["weight_shape"][:].tolist() if self._is_packed else self.stored.shape)
        if len(self.shape) != 2 or min(self.shape) < 1:
            raise ValueError(f"{name} is quantised, but is no matrix")
        self.group_of = parts.get("weight_g_idx")
        errors = []
        for scheme in schemes:
            try:
                self._apply_scheme(scheme)
                return
            except ValueError as error:
                errors.append(error)
        raise errors[0] if errors else ValueError(f"{name} is quantised, but the config has no scheme")

    def _apply_scheme(self, scheme: Mapping[str, Any]) -> None:
        """Raises ValueError if the tensors do not fit it."""
        outputs, inputs = self.shape
        parts, is_symmetric = self.parts, scheme.get("symmetric", True)
        self.bits = scheme.get("num_bits", 8) if self._is_packed else 8
        group_size = scheme.get("group_size") or -1
        self.group = group_size if group_size > 0 else inputs
        if self._is_packed:
            self.expect("codes", self.stored, (outputs, ceil_div(inputs * self.bits, 32)), torch.int32)
        else:
            self.expect("codes", self.stored, self.shape, torch.int8)
        scale_shape = (1,) if scheme.get("strategy") == "tensor" else (outputs, self.groups)
        self.expect("weight_scale", parts.get("weight_scale"), scale_shape, *FLOATS)
        self._zeros = None if is_symmetric else parts.get("weight_zero_point")
        if self._zeros is not None and self._zeros.dtype == torch.int32:
            packed_shape = ceil_div(outputs * self.bits, 32), self.groups
            self.expect("weight_zero_point", self._zeros, packed_shape, torch.int32)
        elif not is_symmetric:
            self.expect("weight_zero_point", self._zeros, scale_shape, torch.int8)
        elif "weight_zero_point" in parts and parts["weight_zero_point"][:].any():
            raise ValueError(f"{self.name} has zero points, but the config says that it is symmetric")
        if self.group_of is not None:
            self.expect("weight_g_idx", self.group_of, (inputs,), torch.int32, torch.int64)

    def words(self, start: int, stop: int) -> Tensor | None:
        words: Tensor | None = self.stored[start:stop] if self._is_packed else None
        return words

    def codes(self, start: int, stop: int) -> Tensor:
        signed: Tensor = self.stored[start:stop]
        return signed.view(torch.uint8) ^ 128

    def scales(self) -> Tensor:
        scales: Tensor = self.parts["weight_scale"][:]
        return scales.expand(self.shape[0], self.groups)

    def zero_points(self) -> Tensor | None:
        if self._zeros is None:
            return None
        zeros: Tensor = self._zeros[:]
        if zeros.dtype == torch.int32:
            return unpacked(zeros.T, self.bits).T[: self.shape[0]]
        return zeros.short().add(2 ** (self.bits - 1)).to(torch.uint8).expand(self.shape[0], self.groups)


_stand_ins: WeakKeyDictionary[UntypedStorage, CompressedMatrix] = WeakKeyDictionary()


def holds_codes(model: nn.Module) -> bool:
    """Whether transformers has loaded the model from this format, and has not decompressed its weights yet."""
    return "ct_decompress_hook" in vars(model)


def is_compressed(module: nn.Module) -> bool:
    return vars(module).get("quantization_status") == "compressed"


def is_its_wrapper(function: Any) -> bool:
    """The hook that decompresses the weights at the first call, or the forward that only quantises activations."""
    code = getattr(function, "__code__", None)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("compressed_tensors.") and code is not None and code.co_name in _WRAPPERS


def weight_of(module: Any) -> Tensor:
    """For a compressed layer, a stand-in without values, which `with_compressed` replaces. Raises ValueError."""
    if not is_compressed(module):
        return cast(Tensor, module.weight)
    parts = {name: tensor.detach() for name in PARTS if (tensor := getattr(module, name, None)) is not None}
    schemes = checked_schemes([module.quantization_scheme.model_dump(mode="json")])
    matrix = CompressedMatrix(f"a {type(module).__name__}", parts, schemes)
    weight = torch.empty(matrix.shape, dtype=module.weight_scale.dtype, device="meta")
    _stand_ins[weight.untyped_storage()] = matrix
    return weight


def with_compressed(decoder: Decoder) -> Decoder:
    """Replace each stand-in by a copy in our layout, which is kept until its original changes."""

    def find(view: Tensor) -> list[list[Rows]] | None:
        matrix = _stand_ins.get(view.untyped_storage()) if view.is_meta else None
        rows = None if matrix is None else Rows.of(view, matrix)
        return None if rows is None else [[rows]]

    def tile(rows: Rows) -> Any:
        return _cached(rows.matrix, (rows.start, rows.stop), lambda: tiled(rows))

    def fill(view: Tensor) -> Tensor:
        if not view.is_meta or (matrix := _stand_ins.get(view.untyped_storage())) is None:
            return view
        whole: Tensor = _cached(matrix, view.dtype, lambda: matrix[(slice(None),)].to(view.dtype).contiguous())
        return whole.as_strided(view.shape, view.stride(), view.storage_offset())

    with outside_inference_mode(), torch.no_grad():
        return with_coded(decoder, find, tile, fill)


def _cached(matrix: Any, form: Hashable, make: Callable[[], Any]) -> Any:
    sums = checksums([part for name, part in matrix.parts.items() if name != "weight_shape"])
    return cached_copy(matrix.stored, form, sums, make)

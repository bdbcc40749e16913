"""Writes a model in the compressed-tensors format."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from graphswitch.checkpoints.files import WEIGHTS_FILE
from graphswitch.models import internals
from graphswitch.ops.quantised import GROUP

from .gptq import QuantisedMatrix


def by_stored_key(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under a checkpoint's keys. There, each expert is a linear layer of its own."""
    stored: dict[str, Tensor] = internals.revert_weight_conversion(model, dict(tensors))
    return stored


def save(
    folder: Path, model: Any, layers: Mapping[str, QuantisedMatrix], tables: Mapping[str, QuantisedMatrix]
) -> None:
    """`tables` are the embeddings and the output layer."""
    tensors = {key: tensor.contiguous() for key, tensor in _stored_tensors(model, layers, tables).items()}
    try:
        save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write the weights ({error})") from None
    (folder / WEIGHTS_FILE).chmod(folder.stat().st_mode & 0o666)
    model.generation_config.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = _quantization_config(model, layers, tables)
    config.save_pretrained(folder)  # last, since nothing opens a folder without a config


def _stored_tensors(
    model: Any, layers: Mapping[str, QuantisedMatrix], tables: Mapping[str, QuantisedMatrix]
) -> dict[str, Tensor]:
    """Tables are plain bytes and are not packed, since transformers can only tie and initialise a `weight`."""
    quantised, tied = {**layers, **tables}, model.all_tied_weights_keys
    plain = {name: tensor for name, tensor in model.state_dict().items() if name not in quantised}
    for name in tables:  # compressed-tensors expects all of a quantised module's buffers
        path = name.removesuffix(".weight")
        plain |= dict(model.get_submodule(path).named_buffers(path))
    tensors = by_stored_key(model, {name: tensor for name, tensor in plain.items() if name not in tied})
    for key, codes in by_stored_key(model, {name: layer.codes for name, layer in layers.items()}).items():
        tensors[f"{key}_packed"] = _packed(codes, _bits(layers))
        tensors[f"{key}_shape"] = torch.tensor(codes.shape)
    tensors |= by_stored_key(model, {name: table.codes for name, table in tables.items() if name not in tied})
    for key, scales in by_stored_key(model, {name: weight.scales for name, weight in quantised.items()}).items():
        # Older transformers squeezes the scales of an expert that has one group.
        tensors[f"{key}_scale"] = scales.to(model.dtype, copy=True).reshape(len(scales), -1)
    return tensors


def _bits(weights: Mapping[str, QuantisedMatrix]) -> int:
    return next(iter(weights.values())).bits


def _packed(codes: Tensor, bits: int) -> Tensor:
    unsigned: Tensor = codes.contiguous().view(torch.uint8) + 2 ** (bits - 1)
    if bits == 4:
        unsigned = unsigned[:, 0::2] | (unsigned[:, 1::2] << 4)
    return unsigned.view(torch.int32)


def _quantization_config(
    model: Any, layers: Mapping[str, QuantisedMatrix], tables: Mapping[str, QuantisedMatrix]
) -> dict[str, Any]:
    def group(targets: list[str], weights: Mapping[str, QuantisedMatrix], layout: str) -> dict[str, Any]:
        scheme = {
            "num_bits": _bits(weights),
            "type": "int",
            "symmetric": True,
            "strategy": "group",
            "group_size": GROUP,
        }
        return {"targets": targets, "weights": scheme, "format": layout}

    def pattern_for(name: str) -> str:
        """A regex for this weight's module in any layer. In a checkpoint, each expert is a module of its own."""
        owner, _, last = re.escape(name).rpartition(r"\.")
        in_any_layer = re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", owner)
        return in_any_layer if last == "weight" else in_any_layer + r"\.\d+\.\w+"

    pattern = "|".join(dict.fromkeys(map(pattern_for, layers)))
    owners = {name.rpartition(".")[0] for name in layers}
    groups = {"layers": group([f"re:({pattern})$"], layers, "pack-quantized")}
    if tables:
        groups["tables"] = group([name.removesuffix(".weight") for name in tables], tables, "naive-quantized")
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if tables else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [name for name, _ in model.named_modules() if re.fullmatch(pattern, name) and name not in owners],
    }

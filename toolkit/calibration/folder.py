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

from .rounding import Rounded


def by_stored_key(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under a checkpoint's keys. There, each expert is a linear layer of its own."""
    stored: dict[str, Tensor] = internals.revert_weight_conversion(model, dict(tensors))
    return stored


def save(folder: Path, model: Any, layers: Mapping[str, Rounded], tables: Mapping[str, Rounded]) -> None:
    """Tables are plain bytes and are not packed, since transformers can only tie and initialise a `weight`."""
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in layers and name not in tables}
    for owner in (name.removesuffix(".weight") for name in tables):  # compressed-tensors expects all of its buffers
        state |= dict(model.get_submodule(owner).named_buffers(owner))
    tied = model.all_tied_weights_keys
    tensors = by_stored_key(model, {name: tensor for name, tensor in state.items() if name not in tied})
    for key, codes in by_stored_key(model, {name: each.codes for name, each in layers.items()}).items():
        tensors |= {f"{key}_packed": _packed(codes, _bits(layers)), f"{key}_shape": torch.tensor(codes.shape)}
    tensors |= by_stored_key(model, {name: each.codes for name, each in tables.items() if name not in tied})
    for key, scales in by_stored_key(model, {name: each.scales for name, each in {**layers, **tables}.items()}).items():
        # Older transformers squeezes the scales of an expert that has one group.
        tensors[f"{key}_scale"] = scales.to(model.dtype, copy=True).reshape(len(scales), -1)
    try:
        save_file({key: each.contiguous() for key, each in tensors.items()}, folder / WEIGHTS_FILE, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write the weights ({error})") from None
    (folder / WEIGHTS_FILE).chmod(folder.stat().st_mode & 0o666)
    model.generation_config.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = _description(model, layers, tables)
    config.save_pretrained(folder)  # last, since nothing opens a folder without it


def _bits(weights: Mapping[str, Rounded]) -> int:
    return next(iter(weights.values())).bits


def _packed(codes: Tensor, bits: int) -> Tensor:
    stored: Tensor = codes.contiguous().view(torch.uint8) + 2 ** (bits - 1)
    return (stored if bits == 8 else stored[:, 0::2] | stored[:, 1::2] << 4).view(torch.int32)


def _description(model: Any, layers: Mapping[str, Rounded], tables: Mapping[str, Rounded]) -> dict[str, Any]:
    def group(targets: list[str], weights: Mapping[str, Rounded], layout: str) -> dict[str, Any]:
        scheme = {
            "num_bits": _bits(weights),
            "type": "int",
            "symmetric": True,
            "strategy": "group",
            "group_size": GROUP,
        }
        return {"targets": targets, "weights": scheme, "format": layout}

    def pattern_for(name: str) -> str:
        """In a checkpoint, a stack of experts is so many linear layers."""
        owner, _, last = re.escape(name).rpartition(r"\.")
        in_any_layer = re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", owner)
        return in_any_layer if last == "weight" else in_any_layer + r"\.\d+\.\w+"

    pattern, owners = "|".join(dict.fromkeys(map(pattern_for, layers))), {name.rpartition(".")[0] for name in layers}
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

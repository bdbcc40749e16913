"""How a checkpoint is quantised, where that is not simply its config's `quantization_config`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .files import optional_file

_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}
_AUTO_ROUND = {  # by its packing_format, after any "auto_round:"
    "auto_gptq": {"quant_method": "gptq", "checkpoint_format": "gptq"},
    "gptq": {"quant_method": "gptq", "checkpoint_format": "gptq"},
    "auto_round": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "gptqmodel": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_awq": {"quant_method": "awq", "version": "gemm"},
    "awq": {"quant_method": "awq", "version": "gemm"},
}


def quantisation_settings(name: str | os.PathLike[str], own: Mapping[str, Any] | None) -> dict[str, Any]:
    """`own` is from config.json. Older tools write only a file beside it, and GPTQ's write their settings twice."""
    settings = dict(own or {})
    if settings.get("quant_method") in ("auto-round", "intel/auto-round"):
        return _from_auto_round(settings)
    if own and settings.get("quant_method") != "gptq":
        return settings
    if beside := _read(name, "quantize_config.json"):
        for key in ("bits", "group_size", "sym", "checkpoint_format"):
            if key in settings and beside.get(key, settings[key]) != settings[key]:
                found = f"{settings[key]} in config.json, but {beside[key]} in quantize_config.json"
                raise ValueError(f"its {key} is {found}")
        return {"quant_method": "gptq"} | beside | settings
    if not own and (beside := _read(name, "quant_config.json")).keys() >= _AWQ_NAMES.keys():
        return {"quant_method": "awq"} | {_AWQ_NAMES.get(key, key): value for key, value in beside.items()}
    return settings


def _read(name: str | os.PathLike[str], file: str) -> dict[str, Any]:
    return {} if (path := optional_file(name, file)) is None else dict(json.loads(Path(path).read_bytes()))


def _from_auto_round(settings: dict[str, Any]) -> dict[str, Any]:
    """Its tensors are GPTQ's or AWQ's. Any other export stays as it is, and so is not ours to read."""
    packing = str(settings.get("packing_format") or settings.get("backend") or "auto_gptq").removeprefix("auto_round:")
    is_weight_only = settings.get("data_type", "int") == "int" and (settings.get("act_bits") or 16) >= 16
    if not is_weight_only or (form := _AUTO_ROUND.get(packing.partition(":")[0])) is None:
        return settings
    return settings | form | {"dynamic": settings.get("extra_config")}

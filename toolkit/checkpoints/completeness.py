"""A checkpoint is read whole or refused: each tensor and each file is used, or is known to be spare."""

import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from .files import SIDE_FILES, WEIGHTS_FILE, optional_file

_SPARE = (
    r"inv_freq$|position_ids$|_float_tensor$|coder\.version$",  # buffers that are computed now, and once were saved
    r"(attn|attention)\.(bias|masked_bias|causal_mask)$",  # causal masks
    r"(^|\.)mtp[._]",  # multi-token prediction (MTP) layers
    r"^v_head\.",  # the value head that TRL adds for training
    r"\.(k|v|kv)_scale$",  # for a cache in FP8
)
_TOWERS = r"vision|visual|audio|image_|multi_modal_projector"
_LAYER_WEIGHT = re.compile(r"(layers?|block|h)\.\d+\..*(weight|scale)$")


def check_keys(missing: Collection[str], extra: Collection[str]) -> None:
    if missing:
        raise ValueError(f"it lacks {len(missing):,} weights, such as {min(missing)}")
    if scales := [key for key in extra if "scale" in key.rpartition(".")[2]]:
        raise ValueError(f"it is quantised in a way that is not supported, with scales such as {min(scales)}")
    if extra:
        raise ValueError(f"its config has no place for {len(extra):,} weights, such as {min(extra)}")


def check_encoder_keys(loading_info: dict[str, Any]) -> None:
    """Takes transformers' loading info. An encoder never uses a pooler, a decoder or another task's head."""
    missing = [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]
    unused = [key for key in loading_info["unexpected_keys"] if _LAYER_WEIGHT.search(key) and "decoder." not in key]
    check_keys(missing, unused)


def without_spare(keys: Iterable[str], model: Any, config: dict[str, Any]) -> list[str]:
    """Of the keys of a checkpoint's unused tensors, the ones that could have changed the model's text."""
    patterns = [*_SPARE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    if any(re.search(_TOWERS, name) for name in config if name.endswith("_config")):  # images are then refused
        patterns.append(_TOWERS)
    text_config = config.get("text_config") or config
    layers, mtp_layers = text_config.get("num_hidden_layers"), text_config.get("num_nextn_predict_layers")
    if layers and mtp_layers:
        patterns += [rf"layers\.{index}\." for index in range(layers, layers + min(mtp_layers, layers))]
    buffers, spare = dict(model.named_buffers()), re.compile("|".join(patterns))
    return [key for key in keys if key not in buffers and not spare.search(key)]


def check_files(name: str | os.PathLike[str]) -> None:
    """transformers silently ignores a damaged generation config, and weight files that it does not look for."""
    folder = Path(name)
    if not folder.is_dir():
        if (file := optional_file(name, "generation_config.json")) is not None:
            _check_side_file(Path(file))
        return
    for path in (each for file in SIDE_FILES for each in (folder.glob(file) if "*" in file else [folder / file])):
        if os.path.lexists(path):
            _check_side_file(path)
    index = folder / f"{WEIGHTS_FILE}.index.json"
    if index.exists() and (folder / WEIGHTS_FILE).exists() and any(folder.glob("model-*-of-*.safetensors")):
        raise ValueError(f"it has both {WEIGHTS_FILE} and shards of it; remove whichever is outdated")
    if (adapter := next(folder.glob("adapter_model.*"), None)) and not (folder / "adapter_config.json").exists():
        raise ValueError(f"it has {adapter.name} but no adapter_config.json; add that, or remove the adapter")


def _check_side_file(path: Path) -> None:
    if not path.is_file() or (path.suffix == ".jinja" and not path.stat().st_size):
        raise ValueError(f"its {path.name} is empty, or is a link to nothing")
    if path.suffix == ".json" and path.name not in ("tokenizer.json", "vocab.json"):  # large, and their readers raise
        try:
            json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise ValueError(f"its {path.name} is damaged or cut short: {error}") from None

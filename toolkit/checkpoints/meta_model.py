"""A transformers model on the meta device, so that it can be described before any weight is read."""

import os
import re
from typing import Any

import torch
from torch import Tensor, nn

from graphswitch.graphs.interrupts import holding_ctrl_c
from graphswitch.models.architectures.multimodal import multimodal_description
from graphswitch.models.inspection.provenance import is_stock
from graphswitch.models.quantised.coded import CodedMatrix

from .completeness import check_keys
from .loading import attention_for, method_of
from .reader import Checkpoint, Reader
from .telechat2 import TeleChat2Config, TeleChat2ForCausalLM

_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_UNSET = -128  # in a buffer of integers


def meta_model(config: Any, auto_class: Any, dtype: torch.dtype | None, checkpoint: Checkpoint) -> Any:
    dtype, settings = dtype or config.dtype or checkpoint.dtype, config.to_dict()
    if checkpoint.stored and getattr(config.get_text_config(), "num_hidden_layers", 0) > len(checkpoint.stored):
        raise ValueError("its config has more layers than it has tensors")
    with holding_ctrl_c(), torch.device("meta"):
        if isinstance(config, TeleChat2Config):
            model = TeleChat2ForCausalLM._from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
        else:
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False, **attention_for(settings))
        model.eval()
    is_quantised = any(isinstance(stored, CodedMatrix) for stored in checkpoint.stored.values())
    if is_quantised and any(is_stock(module, "Conv1D") for module in model.modules()):
        raise ValueError("quantised Conv1D layers are not supported")
    if method_of(settings) == "mxfp4":
        for layer in model.model.layers:
            _pack_experts(layer.mlp.experts)
    weights, tiles = model.state_dict(keep_vars=True), checkpoint.tiles_for(model)
    for target, source in model.all_tied_weights_keys.items():
        if target in tiles and source in tiles:  # transformers ties two stored weights only if they are equal
            _replace(model, target, nn.Parameter(torch.empty_like(weights[target])))
    for pattern, own_dtype in model._get_dtype_plan(dtype).items():
        for key, weight in weights.items():
            if re.search(pattern, key):
                weight.data = weight.to(own_dtype)
    _compute_buffers(model, {key for key, _ in model.named_buffers() if key not in weights})
    checkpoint.adjust(model)
    return model


def _pack_experts(experts: nn.Module) -> None:
    """Give the experts the tensors of an MXFP4 checkpoint in place of their matrices: 32 weights in 16 bytes."""
    for name in ("gate_up_proj", "down_proj"):
        count, inputs, outputs = getattr(experts, name).shape
        delattr(experts, name)
        shape = count, outputs, inputs // 32
        experts.register_buffer(f"{name}_blocks", torch.empty(*shape, 16, dtype=torch.uint8, device="meta"))
        experts.register_buffer(f"{name}_scales", torch.empty(shape, dtype=torch.uint8, device="meta"))


def add_adapter(model: Any, name: str | os.PathLike[str]) -> None:
    """Every rank reads the whole adapter. PEFT's own loading would put it on the meta device with the model."""
    import peft

    dtype, config = model.dtype, peft.PeftConfig.from_pretrained(str(name))
    if (start := getattr(config, "init_lora_weights", True)) not in _PLAIN_STARTS:
        raise ValueError(f"its init_lora_weights is {start!r}, which changes the base model; convert it to plain LoRA")
    for setting in ("layer_replication", "use_dora"):
        if getattr(config, setting, None):
            raise ValueError(f"it has {setting}, so it is not plain LoRA; merge it")
    peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    weights = {
        re.sub(r"(\.lora_[AB])\.", r"\1.default.", key.removeprefix("base_model.model.")): weight.to(dtype)
        for key, weight in peft.load_peft_weights(str(name), device="cpu").items()
    }
    for key, place in model.named_parameters():
        if key in weights and weights[key].shape != place.shape:
            raise ValueError(f"it is for another model: {key} is {list(weights[key].shape)}, not {list(place.shape)}")
    missing, extra = model.eval().load_state_dict(weights, strict=False, assign=True)
    check_keys([key for key in missing if ".lora_" in key], extra)


def _compute_buffers(model: Any, keys: set[str]) -> None:
    """Fill the buffers that no checkpoint holds, such as RoPE's frequencies, as `from_pretrained` does."""
    for key in keys:
        buffer = model.get_buffer(key)
        unset = torch.nan if buffer.is_floating_point() else _UNSET
        _replace(model, key, torch.full_like(buffer, unset, device="cpu"))
    for owner in {key.rpartition(".")[0] for key in keys}:
        _nearest_initialiser(model, owner)._init_weights(model.get_submodule(owner))
    for key in sorted(keys):
        buffer = model.get_buffer(key)
        if (buffer.isnan() | (buffer == _UNSET)).any():
            raise ValueError(f"transformers gives no value to its buffer {key}")


def _nearest_initialiser(model: Any, path: str) -> Any:
    """The module at that path, or its closest ancestor, that has `_init_weights`."""
    while path and not hasattr(model.get_submodule(path), "_init_weights"):
        path = path.rpartition(".")[0]
    return model.get_submodule(path)


def _replace(model: nn.Module, key: str, tensor: Tensor) -> None:
    owner, _, attribute = key.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def fill_towers(model: Any, read: Reader) -> None:
    """Read a multimodal model's towers into it. They run their own code, so they need real weights."""
    if (description := multimodal_description(model)) is None:
        return
    tensors = model.model.state_dict(keep_vars=True) | dict(model.model.named_buffers())
    for key, tensor in tensors.items():
        if tensor.is_meta and key.startswith(f"{description.inner}."):  # a weight of the language model
            continue
        values = read(tensor)
        _replace(model.model, key, nn.Parameter(values) if isinstance(tensor, nn.Parameter) else values)

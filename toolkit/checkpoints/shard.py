"""Loads a decoder, or a rank's shard of it: the model is built without memory, described, cut, and only then read."""

import os
import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from graphswitch.models.parts import Decoder
from graphswitch.models.reading import check_weights
from graphswitch.models.registry import described
from graphswitch.models.sharding import Place, sharded
from graphswitch.ops.tolerance import same_values

from .loading import base_of, check_keys, is_telechat, loading, read_config
from .reader import Checkpoint, Reader
from .telechat2 import TeleChat2Config, TeleChat2ForCausalLM


def is_mxfp4(config: dict[str, Any]) -> bool:
    """transformers would widen those experts to 16 bits on a CPU."""
    method = (config.get("quantization_config") or {}).get("quant_method")
    return (config.get("model_type"), method) == ("gpt_oss", "mxfp4")


def load_shard(
    name: str | os.PathLike[str], place: Place | None, device: str, dtype: torch.dtype | None
) -> tuple[Any, Decoder]:
    """The model, whose weights have no values, and the shard. Raises Unsupported if it cannot be split so."""
    is_ours, (base, has_adapter) = is_telechat(read_config(name)), base_of(name)
    with torch.inference_mode(False), torch.no_grad():
        with loading(name):
            checkpoint = Checkpoint(base)
            model = _hollow_model(base, is_ours, dtype, checkpoint)
            read = Reader(checkpoint, model, torch.device(device))
            check_keys(read.missing, read.unexpected if is_ours else ())
            if has_adapter:
                _add_adapter(model, name)
        views = described(model) if place is None else sharded(described(model), place)
        with loading(name):
            decoder = _retied(tree_map_only(Tensor, read, views))
    check_weights(decoder)
    return model, decoder


def _hollow_model(name: Any, is_ours: bool, dtype: torch.dtype | None, checkpoint: Checkpoint) -> Any:
    config: Any = (TeleChat2Config if is_ours else AutoConfig).from_pretrained(name, trust_remote_code=False)
    is_packed = is_mxfp4(config.to_dict())
    if getattr(config, "quantization_config", None) and not is_packed:
        raise ValueError("it is stored quantised; use the original, with quantize")
    dtype = dtype or config.dtype or checkpoint.dtype
    with torch.device("meta"):
        if is_ours:
            model = TeleChat2ForCausalLM._from_config(config, dtype=dtype).eval()  # type: ignore[no-untyped-call]
        else:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    for layer in model.model.layers if is_packed else ():
        _pack_experts(layer.mlp.experts)
    with suppress(OSError):  # there is none, and the config's end tokens stand
        model.generation_config = GenerationConfig.from_pretrained(name)
    weights, stored = model.state_dict(keep_vars=True), checkpoint.tiles_for(model)
    for target, source in model.all_tied_weights_keys.items():
        if target in stored and source in stored:  # transformers ties those only if they are equal
            _replace(model, target, nn.Parameter(torch.empty_like(weights[target])))
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for key in filter(re.compile(pattern).search, weights):
            weights[key].data = weights[key].to(kept)
    _compute_buffers(model, {key for key, _ in model.named_buffers() if key not in weights})
    return model


def _pack_experts(experts: nn.Module) -> None:
    """Give them the tensors of an MXFP4 checkpoint in place of their matrices."""
    for name in ("gate_up_proj", "down_proj"):
        count, inputs, outputs = getattr(experts, name).shape
        delattr(experts, name)
        for part, last in (("blocks", (16,)), ("scales", ())):
            packed = torch.empty(count, outputs, inputs // 32, *last, dtype=torch.uint8, device="meta")
            experts.register_buffer(f"{name}_{part}", packed)


def _add_adapter(model: Any, name: str | os.PathLike[str]) -> None:
    """It is small, so every rank reads all of it. PEFT's own loading would put it on the meta device with the model."""
    import peft

    dtype = model.dtype
    peft.inject_adapter_in_model(peft.PeftConfig.from_pretrained(str(name)), model, low_cpu_mem_usage=True)
    weights = {
        re.sub(r"(\.lora_[AB])\.", r"\1.default.", key.removeprefix("base_model.model.")): weight.to(dtype)
        for key, weight in peft.load_peft_weights(str(name), device="cpu").items()
    }
    missing, extra = model.eval().load_state_dict(weights, strict=False, assign=True)
    check_keys([key for key in missing if ".lora_" in key], extra)


def _compute_buffers(model: Any, keys: set[str]) -> None:
    """Those that no checkpoint holds, such as RoPE's frequencies, in the way that `from_pretrained` does."""
    for key in keys:
        _replace(model, key, torch.full_like(model.get_buffer(key), torch.nan, device="cpu"))
    for owner in {key.rpartition(".")[0] for key in keys}:
        model._init_weights(model.get_submodule(owner))
    if unknown := sorted(key for key in keys if model.get_buffer(key).isnan().any()):
        raise ValueError(f"transformers gives no value to its buffer {unknown[0]}")


def _replace(model: nn.Module, key: str, tensor: Tensor) -> None:
    owner, _, attribute = key.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _retied(decoder: Decoder) -> Decoder:
    """A checkpoint may hold a tied table twice."""
    table, matrix = decoder.embedding.table, decoder.head.linear.weights[0].matrix
    if isinstance(table, Tensor) and table is not matrix and table.shape == matrix.shape and same_values(table, matrix):
        return decoder._replace(embedding=decoder.embedding._replace(table=matrix))
    return decoder

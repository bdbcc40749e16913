"""Loads a quantised decoder, or a rank's shard: the model is built without memory, described, and only then read."""

import os
import re
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig

from graphswitch.models.coded import CodedMatrix, tiled, with_coded
from graphswitch.models.multimodal import multimodal_description
from graphswitch.models.parts import Decoder
from graphswitch.models.provenance import is_stock
from graphswitch.models.reading import check_weights
from graphswitch.models.registry import described
from graphswitch.models.sharding import Place, sharded
from graphswitch.ops import Dense
from graphswitch.ops.tolerance import same_values

from .loading import auto_class, base_of, check_keys, gguf_file, is_telechat, loading, method_of, read_config
from .quantised import METHODS, with_matrices
from .reader import Checkpoint, Reader
from .stored import open_tensors
from .telechat2 import TeleChat2Config, TeleChat2ForCausalLM

_UNSET = -128  # in a buffer of integers


def is_read_by_us(config: dict[str, Any]) -> bool:
    """transformers would widen these quantised weights to 16 bits, or needs other packages for them."""
    return method_of(config) in (*METHODS, "gguf") or (config.get("model_type"), method_of(config)) == (
        "gpt_oss",
        "mxfp4",
    )


def load_shard(
    name: str | os.PathLike[str], place: Place | None, device: str, dtype: torch.dtype | None
) -> tuple[Any, Decoder]:
    """The model, of which only the towers have values, and the shard. Raises Unsupported if it cannot be split so."""
    settings, (base, has_adapter) = read_config(name), base_of(name)
    with torch.inference_mode(False), torch.no_grad():
        with loading(name):
            checkpoint, config = _opened(base, settings, place is not None)
            model = _hollow_model(config, auto_class(settings), dtype, checkpoint)
            with suppress(OSError, ValueError):  # there is none, and the config's end tokens stand
                model.generation_config = (
                    model.generation_config if gguf_file(base) else GenerationConfig.from_pretrained(base)
                )
            read = Reader(checkpoint, model, torch.device(device))
            check_keys(read.missing, read.unexpected if is_telechat(settings) else _biases(checkpoint, read.unexpected))
            if has_adapter:
                _add_adapter(model, name)
        views = described(model) if place is None else sharded(described(model), place)
        with loading(name):
            tile = cache(partial(tiled, device=torch.device(device)))
            decoder = _retied(with_coded(views, read.coded_rows, tile, read))
            _fill_towers(model, read)
    check_weights(decoder)
    return model, decoder


def _opened(name: Any, settings: dict[str, Any], is_split: bool) -> tuple[Checkpoint, Any]:
    """With its config, which no longer says that it is quantised unless its experts are MXFP4."""
    if is_split and (method := method_of(settings)) not in (None, "mxfp4"):
        raise ValueError(f"a {method} checkpoint cannot be split over ranks yet; use the original, with quantize")
    if (path := gguf_file(name)) is not None:
        from .gguf.checkpoint import GgufCheckpoint

        return (opened := GgufCheckpoint(path)), AutoConfig.for_model(**opened.config)
    config: Any = (TeleChat2Config if is_telechat(settings) else AutoConfig).from_pretrained(
        name, trust_remote_code=False
    )
    if method_of(settings) not in METHODS:
        return Checkpoint(open_tensors(name)), config
    del config.quantization_config
    return Checkpoint(with_matrices(open_tensors(name, is_mapped=False), settings["quantization_config"])), config


def _biases(checkpoint: Checkpoint, keys: list[str]) -> list[str]:
    """Those of quantised layers that are not zeros, which GPTQ's tools write for a layer that has none."""
    stored, layers = checkpoint.stored, (key.removesuffix("bias") for key in keys if key in checkpoint.stored)
    return [
        f"{at}bias"
        for at in layers
        if isinstance(stored.get(f"{at}weight"), CodedMatrix) and stored[f"{at}bias"][:].any()
    ]


def _fill_towers(model: Any, read: Reader) -> None:
    if (description := multimodal_description(model)) is not None:
        for key, weight in model.model.state_dict(keep_vars=True).items():
            if not key.startswith(f"{description.inner}."):
                _replace(
                    model.model, key, nn.Parameter(read(weight)) if isinstance(weight, nn.Parameter) else read(weight)
                )
        for key, buffer in model.model.named_buffers():
            if not buffer.is_meta:
                _replace(model.model, key, read(buffer))


def _hollow_model(config: Any, kind: Any, dtype: torch.dtype | None, checkpoint: Checkpoint) -> Any:
    dtype = dtype or config.dtype or checkpoint.dtype
    if checkpoint.stored and getattr(config.get_text_config(), "num_hidden_layers", 0) > len(checkpoint.stored):
        raise ValueError("its config has more layers than it has tensors")
    with torch.device("meta"):
        if isinstance(config, TeleChat2Config):
            model = TeleChat2ForCausalLM._from_config(config, dtype=dtype).eval()  # type: ignore[no-untyped-call]
        else:
            model = kind.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    if any(is_stock(m, "Conv1D") for m in model.modules()) and any(
        isinstance(s, CodedMatrix) for s in checkpoint.stored.values()
    ):
        raise ValueError("quantised Conv1D layers are not supported")
    for layer in model.model.layers if method_of(config.to_dict()) == "mxfp4" else ():
        _pack_experts(layer.mlp.experts)
    weights, stored = model.state_dict(keep_vars=True), checkpoint.tiles_for(model)
    for target, source in model.all_tied_weights_keys.items():
        if target in stored and source in stored:  # transformers ties those only if they are equal
            _replace(model, target, nn.Parameter(torch.empty_like(weights[target])))
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for key in filter(re.compile(pattern).search, weights):
            weights[key].data = weights[key].to(kept)
    _compute_buffers(model, {key for key, _ in model.named_buffers() if key not in weights})
    checkpoint.adjust(model)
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
    for key, buffer in zip(keys, map(model.get_buffer, keys), strict=True):
        _replace(model, key, torch.full_like(buffer, torch.nan if buffer.is_floating_point() else _UNSET, device="cpu"))
    for owner in {key.rpartition(".")[0] for key in keys}:
        holders = (model.get_submodule(owner.rsplit(".", depth)[0]) for depth in range(owner.count(".") + 1))
        next((each for each in holders if hasattr(each, "_init_weights")), model)._init_weights(
            model.get_submodule(owner)
        )
    buffers = zip(keys, map(model.get_buffer, keys), strict=True)
    if unknown := sorted(key for key, buffer in buffers if (buffer.isnan() | (buffer == _UNSET)).any()):
        raise ValueError(f"transformers gives no value to its buffer {unknown[0]}")


def _replace(model: nn.Module, key: str, tensor: Tensor) -> None:
    owner, _, attribute = key.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _retied(decoder: Decoder) -> Decoder:
    """A checkpoint may hold a tied table twice."""
    table, head = decoder.embedding.table, decoder.head.linear.weights[0]
    are_apart = isinstance(table, Tensor) and isinstance(head, Dense) and table is not head.matrix
    if are_apart and same_values(table, head.matrix):  # type: ignore[arg-type]
        return decoder._replace(embedding=decoder.embedding._replace(table=head.matrix))
    return decoder

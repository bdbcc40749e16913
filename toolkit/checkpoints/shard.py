"""Loads a quantised decoder, or a rank's shard: the model is built without memory, described, and only then read."""

import os
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.inspection.reading import check_parts
from graphswitch.models.inspection.registry import DESCRIPTIONS, described
from graphswitch.models.parts import Decoder
from graphswitch.models.quantised.coded import tiled, with_coded
from graphswitch.models.sharding import Place, sharded
from graphswitch.ops import Dense
from graphswitch.ops.runtime.tolerance import same_values

from .completeness import check_keys, without_spare
from .fp8 import is_fp8, with_fp8_tensors
from .loading import auto_class, gguf_file, is_telechat, loading, locate_generator, method_of, read_generation_config
from .meta_model import add_adapter, fill_towers, meta_model
from .quantised import METHODS, with_matrices
from .reader import Checkpoint, Reader
from .stored import open_tensors
from .telechat2 import TeleChat2Config


def is_read_by_us(config: dict[str, Any]) -> bool:
    """transformers would widen these quantised weights to 16 bits, or needs other packages for them."""
    method = method_of(config)
    if is_fp8(config.get("quantization_config") or {}):
        return any(name in DESCRIPTIONS for name in config.get("architectures") or ())
    return method in (*METHODS, "gguf") or (method == "mxfp4" and config.get("model_type") == "gpt_oss")


def load_shard(
    name: str | os.PathLike[str], place: Place | None, device: str, dtype: torch.dtype | None
) -> tuple[Any, Decoder]:
    """The model, of which only the towers have values, and the shard. Raises Unsupported if it cannot be split so."""
    base, has_adapter, settings = locate_generator(name)
    with outside_inference_mode(), torch.no_grad():
        with loading(name):
            checkpoint, config = _open_checkpoint(base, settings, is_split=place is not None)
            model = meta_model(config, auto_class(settings), dtype, checkpoint)
            if gguf_file(base) is None:
                for folder in dict.fromkeys((base, name)):
                    read_generation_config(model, folder)
            read = Reader(checkpoint, model, torch.device(device))
            unused = without_spare(read.unexpected, model, settings)
            check_keys(read.missing, _without_harmless(checkpoint, model, unused))
            if has_adapter:
                add_adapter(model, name)
        views = described(model) if place is None else sharded(described(model), place)
        with loading(name):
            tile = cache(partial(tiled, device=torch.device(device)))
            decoder = _retied(with_coded(views, read.coded_rows, tile, read))
            fill_towers(model, read)
    check_parts(decoder, decoder.dtype, decoder.device)
    return model, decoder


def _open_checkpoint(name: Any, settings: dict[str, Any], is_split: bool) -> tuple[Checkpoint, Any]:
    """The checkpoint and its config. The config loses its `quantization_config`, except for MXFP4 experts."""
    method, path = method_of(settings), gguf_file(name)
    tensors = {} if path else open_tensors(name, is_mapped=method in (None, "mxfp4"))
    if is_split and method not in (None, "mxfp4"):
        raise ValueError(
            f"it is stored quantised, by {method}, and cannot be split yet; use the original, with quantize"
        )
    if path is not None:
        from .gguf.checkpoint import GgufCheckpoint

        checkpoint = GgufCheckpoint(path)
        return checkpoint, AutoConfig.for_model(**checkpoint.config)
    config_class: Any = TeleChat2Config if is_telechat(settings) else AutoConfig
    config = config_class.from_pretrained(name, trust_remote_code=False)
    quantisation = settings.get("quantization_config") or {}
    if method not in METHODS and not is_fp8(quantisation):
        return Checkpoint(tensors), config
    vars(config).pop("quantization_config", None)
    joined = with_fp8_tensors if is_fp8(quantisation) else with_matrices
    return Checkpoint(joined(tensors, quantisation)), config


def _without_harmless(checkpoint: Checkpoint, model: Any, keys: list[str]) -> list[str]:
    """GPTQ's tools write a bias of zeros for a layer that has none, and a tied table's scales are stored twice."""
    tied = {f"{name}_scale" for name in model.all_tied_weights_keys}
    zeros = {
        key
        for key in keys
        if key.endswith(".bias") and key in checkpoint.stored and not checkpoint.stored[key][:].any()
    }
    return [key for key in keys if key not in tied and key not in zeros]


def _retied(decoder: Decoder) -> Decoder:
    """A checkpoint may hold a tied table twice."""
    table, head = decoder.embedding.table, decoder.head.linear.weights[0]
    are_apart = isinstance(table, Tensor) and isinstance(head, Dense) and table is not head.matrix
    if are_apart and same_values(table, head.matrix):  # type: ignore[arg-type]
        return decoder._replace(embedding=decoder.embedding._replace(table=head.matrix))
    return decoder

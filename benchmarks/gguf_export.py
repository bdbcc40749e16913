"""Writes a transformers Llama as a GGUF file for llama.cpp and ik_llama.cpp to read, and converts it to other types."""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor


def export(model: Any, path: Path) -> None:
    """With the very same bf16 weights."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")  # the benchmark feeds token ids

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _pairs_adjacent(weight, config.head_dim)
        target = names.get_name(name, try_suffixes=(".weight",))
        assert target is not None, name
        if weight.ndim == 1:  # llama.cpp takes norm weights only as float32
            writer.add_tensor(target, weight.float().numpy())
        else:
            writer.add_tensor(target, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(source: str, target: Path, kind: str) -> None:
    """By llama.cpp's own quantiser, with its defaults. `kind` is its name for a type, such as Q4_0."""
    import llama_cpp
    from llama_cpp import _logger

    _logger.set_verbose(False)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(source.encode(), bytes(target), ctypes.pointer(settings)):
        raise SystemExit(f"llama.cpp could not make {kind}")


def _pairs_adjacent(weight: Tensor, head_dim: int) -> Tensor:
    """transformers rotates a head's two halves against each other; llama.cpp rotates neighbouring rows."""
    order = torch.arange(head_dim).view(2, -1).T.flatten()
    return weight.view(-1, head_dim, weight.shape[1])[:, order].flatten(0, 1).contiguous()

"""Writes a transformers model as a GGUF file for llama.cpp and ik_llama.cpp, and converts it to other types."""

import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

Weights = Iterator[tuple[str, Tensor]]


def export(model: Any, path: Path, tokenizer: Any = None) -> None:
    """With the very same bf16 weights. The model is of one of `_ARCHITECTURES`."""
    config = model.config
    architecture, describe = _ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(getattr(config, "norm_eps", None) or config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    if tokenizer is not None and len(tokenizer) == config.vocab_size:
        _add_tokenizer(writer, tokenizer)
    else:
        writer.add_tokenizer_model("none")  # llama.cpp is then given token ids

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    parameters = {name: each.detach() for name, each in model.named_parameters()}
    for name, weight in describe(writer, model, parameters):
        target = names.get_name(name, try_suffixes=(".weight", ".bias")) if name.startswith(("model", "lm_")) else name
        assert target is not None, name
        if weight.ndim == 3 and weight.shape[1] == 1:  # llama.cpp takes convolutions, norms and biases as float32
            writer.add_tensor(target, weight[:, 0].float().numpy())
        elif weight.ndim == 1 or target.endswith((".bias", "ffn_gate_inp.weight")):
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


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    """llama.cpp is told to split text as SmolLM2's tokenizer does."""
    ids, added = range(len(tokenizer)), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([gguf.TokenType.CONTROL if id_ in added else gguf.TokenType.NORMAL for id_ in ids])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _pairs_adjacent(weight: Tensor, head_dim: int) -> Tensor:
    """transformers rotates a head's two halves against each other; llama.cpp rotates neighbouring rows."""
    order = torch.arange(head_dim).view(2, -1).T.flatten()
    return weight.view(-1, head_dim, weight.shape[1])[:, order].flatten(0, 1).contiguous()


def _llama(writer: Any, model: Any, weights: dict[str, Tensor]) -> Weights:
    config = model.config
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _pairs_adjacent(weight, config.head_dim)
        yield name, weight


def _lfm2(writer: Any, model: Any, weights: dict[str, Tensor]) -> Weights:
    config = model.config
    writer.add_feed_forward_length(model.model.layers[0].feed_forward.w1.out_features)
    writer.add_head_count_kv([0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types])
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_shortconv_l_cache(config.conv_L_cache)
    yield from weights.items()


def _qwen35(writer: Any, model: Any, weights: dict[str, Tensor]) -> Weights:
    """With as many key heads as value heads, and attention in every fourth layer."""
    config = model.config
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(2 * len(model.model.rotary_emb.inv_freq))
    writer.add_rope_dimension_sections([*model.model.rotary_emb.mrope_section, 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight = -weight.float().exp()
        elif name.endswith("norm.weight") and "linear_attn" not in name:  # transformers stores these as offsets from 1
            weight = weight.float() + 1
        yield name.replace("dt_bias", "dt_proj.bias"), weight


def _gemma4(writer: Any, model: Any, weights: dict[str, Tensor]) -> Weights:
    config, layers = model.config, model.model.layers
    head_dim_if_sliding = {layer.self_attn.is_sliding: layer.self_attn.head_dim for layer in layers}
    writer.add_feed_forward_length([layer.mlp.intermediate_size for layer in layers])
    writer.add_head_count_kv(config.num_attention_heads // layers[0].self_attn.num_key_value_groups)
    for suffix, size in (("", head_dim_if_sliding[False]), ("_swa", head_dim_if_sliding[True])):
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            writer.add_uint32(f"gemma4.{name}{suffix}", size)
    writer.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern([layer.self_attn.is_sliding for layer in layers])
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    writer.add_final_logit_softcapping(config.final_logit_softcapping)
    # llama.cpp divides each pair's frequency by one of these, which stops the pairs that do not turn.
    yield "rope_freqs.weight", torch.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1.0, 1e30)
    yield from weights.items()


def _gpt_oss(writer: Any, model: Any, weights: dict[str, Tensor]) -> Weights:
    config, rope = model.config, model.config.rope_parameters
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_expert_feed_forward_length(config.intermediate_size)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_sliding_window(config.sliding_window)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(rope["factor"])
    writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    for name, weight in weights.items():
        if ".experts." not in name:
            yield name.replace("sinks", "sinks.weight"), weight
            continue
        layer, kind = name.split(".")[2], "bias" if name.endswith("bias") else "weight"
        weight = weight if kind == "bias" else weight.mT  # [experts, outputs, ...]
        parts = {"gate": weight[:, ::2], "up": weight[:, 1::2]} if "gate_up" in name else {"down": weight}
        yield from ((f"blk.{layer}.ffn_{part}_exps.{kind}", each.contiguous()) for part, each in parts.items())


_ARCHITECTURES = {
    "gpt_oss": ("gpt-oss", _gpt_oss),
    "llama": ("llama", _llama),
    "lfm2": ("lfm2", _lfm2),
    "qwen3_5_text": ("qwen35", _qwen35),
    "gemma4_text": ("gemma4", _gemma4),
}

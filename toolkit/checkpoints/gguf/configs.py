"""The transformers config for the model that a GGUF file's metadata describes."""

from collections.abc import Callable, Mapping
from typing import Any

from .file import FloatTensor, TensorInfo

Config = dict[str, Any]
_REQUIRED = object()
_MAX_SIZE = 2**24
_HARMLESS = {"vocab_size", "rope.scaling.finetuned", "pooling_type", "expert_group_count", "expert_group_used_count"}


class Metadata:
    """The settings of the file's architecture. One that is never read might change the result, so it is refused."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> None:
        self.architecture, self.tensors = metadata.get("general.architecture"), tensors
        prefix = f"{self.architecture}."
        self._values = {name.removeprefix(prefix): value for name, value in metadata.items() if name.startswith(prefix)}
        is_off = {name for name, value in self._values.items() if value == 0 and not isinstance(value, bool)}
        self.unread = self._values.keys() - _HARMLESS - is_off

    def read(self, name: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(name)
        if (value := self._values.get(name, default)) is _REQUIRED:
            raise ValueError(f"its metadata lacks {self.architecture}.{name}")
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, int) and not 0 <= item <= _MAX_SIZE for item in items):
            raise ValueError(f"its {self.architecture}.{name} is {value}, which no model has")
        return value

    def size(self, name: str, default: Any = _REQUIRED) -> Any:
        """One number, if the file gives the same for each layer."""
        value = self.read(name, default)
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def ignore(self, prefix: str) -> None:
        self.unread = {name for name in self.unread if not name.startswith(prefix)}

    def expect(self, name: str, allowed: Any) -> None:
        """The setting must be absent, or have this value."""
        if (value := self.read(name, allowed)) != allowed:
            raise ValueError(f"{self.architecture}.{name} of {value} is not supported")

    def has_tensor(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.tensors)

    def tensor_values(self, name: str) -> list[float]:
        return FloatTensor(self.tensors[name])[:].tolist()


def _common(meta: Metadata, has_partial_rope: bool = False) -> Config:
    hidden, heads = meta.read("embedding_length"), meta.size("attention.head_count")
    layers = meta.read("block_count") - meta.read("nextn_predict_layers", 0)
    if "token_embd.weight" not in meta.tensors or not 0 < layers <= len(meta.tensors):
        raise ValueError(f"it lacks the tensors for an embedding and {layers:,} layers")
    head_dim = meta.read("attention.key_length", hidden // heads)
    meta.expect("attention.value_length", head_dim)
    meta.expect("attention.causal", True)
    rope = _rope(meta)
    if has_partial_rope:
        rope["partial_rotary_factor"] = meta.read("rope.dimension_count", head_dim) / head_dim
    else:
        meta.expect("rope.dimension_count", head_dim)
    return {
        "vocab_size": meta.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": meta.size("feed_forward_length", 1),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": meta.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": meta.read("context_length"),
        "rms_norm_eps": meta.read("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in meta.tensors,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def _rope(meta: Metadata) -> Config:
    rope = {"rope_type": "default", "rope_theta": meta.read("rope.freq_base", 10_000.0)}
    scaling = meta.read("rope.scaling.type", "linear")  # a factor with no type is linear
    original_context = meta.read("rope.scaling.original_context_length", meta.read("context_length"))
    if scaling not in ("none", "linear", "yarn"):
        raise ValueError(f"RoPE scaling of type {scaling!r} is not supported")
    factor = meta.read("rope.scaling.factor", 1.0)
    if factor == 1 or scaling == "none":
        return rope
    rope |= {"rope_type": scaling, "factor": factor}
    if scaling == "yarn":
        meta.expect("rope.scaling.yarn_beta_fast", 32)
        meta.expect("rope.scaling.yarn_beta_slow", 1)
        rope["original_max_position_embeddings"] = original_context
        truncates_by_default = meta.architecture != "gpt-oss"  # older files lack the setting
        rope["truncate"] = meta.read("rope.scaling.yarn_truncate", truncates_by_default)
    return rope


def _experts(meta: Metadata, count_key: str = "num_experts") -> Config:
    return {count_key: meta.read("expert_count"), "num_experts_per_tok": meta.read("expert_used_count")}


def _biases(meta: Metadata) -> Config:
    return {"attention_bias": meta.has_tensor("attn_q.bias"), "mlp_bias": meta.has_tensor("ffn_up.bias")}


def _llama(meta: Metadata) -> Config:
    if meta.read("expert_count", 0):
        return _common(meta) | _experts(meta, "num_local_experts") | {"model_type": "mixtral"}
    meta.expect("expert_used_count", 0)
    return _common(meta) | _biases(meta) | {"model_type": "llama"}


def _mistral3(meta: Metadata) -> Config:
    """Mistral Small 3 has this architecture too, with queries that do not grow."""
    config = _common(meta)
    if not (growth := meta.read("attention.temperature_scale", 0)):
        return config | {"model_type": "mistral", "sliding_window": None}
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": growth,
        "original_max_position_embeddings": meta.read("rope.scaling.original_context_length"),
        "mscale": 1.0,
        "mscale_all_dim": meta.read("rope.scaling.yarn_log_multiplier", 0.0),
    }
    return config | {"model_type": "ministral3"}


def _smollm3(meta: Metadata) -> Config:
    uses_rope = meta.read("attention.rope_pattern", None)
    if uses_rope:
        uses_rope = [int(each) for each in uses_rope]
    return _common(meta) | {"model_type": "smollm3", "no_rope_layers": uses_rope}


def _granite(meta: Metadata) -> Config:
    meta.expect("rope.scaling.finetuned", True)
    # Granite 4's converter writes these for a dense model too. Any tensor that they were for would be refused.
    meta.ignore("ssm.")
    meta.ignore("expert_shared_feed_forward_length")
    config = _common(meta)
    config |= {
        "logits_scaling": meta.read("logit_scale"),
        "residual_multiplier": meta.read("residual_scale", 1.0),
        "embedding_multiplier": meta.read("embedding_scale", 1.0),
        "attention_multiplier": meta.read("attention.scale", config["head_dim"] ** -0.5),
    }
    if meta.read("expert_count", 0):
        return config | _experts(meta, "num_local_experts") | {"model_type": "granitemoe"}
    meta.expect("expert_used_count", 0)
    return config | _biases(meta) | {"model_type": "granite"}


def _qwen3_moe(meta: Metadata) -> Config:
    config = _common(meta) | _experts(meta)
    return config | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": meta.read("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _phi3(meta: Metadata) -> Config:
    meta.read("attention.sliding_window", 0)  # ignored, as in llama.cpp
    config = _common(meta, has_partial_rope=True)
    original_context = meta.read("rope.scaling.original_context_length", config["max_position_embeddings"])
    if "rope_factors_long.weight" in meta.tensors:
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "long_factor": meta.tensor_values("rope_factors_long.weight"),
            "short_factor": meta.tensor_values("rope_factors_short.weight"),
            "original_max_position_embeddings": original_context,
            "attention_factor": meta.read("rope.scaling.attn_factor", 1.0),
        }
    return config | {"model_type": "phi3", "original_max_position_embeddings": original_context}


def _layer_types(are_sliding: list[Any]) -> list[str]:
    return ["sliding_attention" if is_sliding else "full_attention" for is_sliding in are_sliding]


def _all_but_every(period: int, layers: int) -> list[bool]:
    """False for the last layer of each period, and True for the others."""
    return [(index + 1) % period != 0 for index in range(layers)]


def _gemma(meta: Metadata, default_period: int, layers_of_27b: int) -> Config:
    """The 27B model scales its scores differently, and is known only by its number of layers."""
    config = _common(meta)
    layers, pattern = config["num_hidden_layers"], meta.read("attention.sliding_window_pattern", default_period)
    scalar = config["hidden_size"] // config["num_attention_heads"] if layers == layers_of_27b else config["head_dim"]
    return config | {
        "sliding_window": meta.read("attention.sliding_window"),
        "layer_types": _layer_types(pattern if isinstance(pattern, list) else _all_but_every(pattern, layers)),
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": meta.read("final_logit_softcapping", 0) or None,
    }


def _gemma2(meta: Metadata) -> Config:
    config = _gemma(meta, default_period=2, layers_of_27b=46)
    return config | {"model_type": "gemma2", "attn_logit_softcapping": meta.read("attn_logit_softcapping", 50.0)}


def _rope_by_layer_type(meta: Metadata, full: Config) -> Config:
    sliding = {"rope_type": "default", "rope_theta": meta.read("rope.freq_base_swa", 10_000.0)}
    return {"full_attention": full, "sliding_attention": sliding}


def _gemma3(meta: Metadata) -> Config:
    config = _gemma(meta, default_period=6, layers_of_27b=62)
    return config | {
        "model_type": "gemma3_text",
        "rope_parameters": _rope_by_layer_type(meta, config["rope_parameters"]),
    }


def _for_each_layer(value: Any, layers: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * layers


def _gemma4(meta: Metadata) -> Config:
    config, are_sliding = _common(meta), meta.read("attention.sliding_window_pattern")
    mlp_widths = _for_each_layer(config["intermediate_size"], len(are_sliding))
    kv_heads = _for_each_layer(config["num_key_value_heads"], len(are_sliding))
    sliding_head_dim = meta.read("attention.key_length_swa")
    meta.expect("attention.value_length_swa", sliding_head_dim)
    meta.expect("rope.dimension_count_swa", sliding_head_dim)
    full_layer, sliding_layer = are_sliding.index(False), are_sliding.index(True)
    divisors = meta.tensor_values("rope_freqs.weight")  # 1 for a pair that turns, and huge for one that does not
    proportional = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    config |= {
        "model_type": "gemma4_text",
        "rope_parameters": _rope_by_layer_type(meta, config["rope_parameters"] | proportional),
        "layer_types": _layer_types(are_sliding),
        "global_head_dim": config["head_dim"],
        "head_dim": sliding_head_dim,
        "sliding_window": meta.read("attention.sliding_window"),
        "num_key_value_heads": kv_heads[sliding_layer],
        "num_global_key_value_heads": kv_heads[full_layer],
        "attention_k_eq_v": f"blk.{full_layer}.attn_v.weight" not in meta.tensors,
        "intermediate_size": mlp_widths[0],
        "use_double_wide_mlp": mlp_widths[-1] != mlp_widths[0],
        "num_kv_shared_layers": meta.read("attention.shared_kv_layers", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "hidden_size_per_layer_input": meta.read("embedding_length_per_layer_input"),
        "final_logit_softcapping": meta.read("final_logit_softcapping", 0) or None,
    }
    if meta.read("expert_count", 0):
        config |= {
            "enable_moe_block": True,
            "num_experts": meta.read("expert_count"),
            "top_k_experts": meta.read("expert_used_count"),
            "moe_intermediate_size": meta.read("expert_feed_forward_length"),
        }
    return config


def _lfm2(meta: Metadata) -> Config:
    config = _common(meta)
    kv_heads = _for_each_layer(config["num_key_value_heads"], config["num_hidden_layers"])  # 0 for a convolution
    eps = config.pop("rms_norm_eps")
    return config | {
        "model_type": "lfm2",
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": meta.read("shortconv.l_cache"),
        "norm_eps": eps,
        "num_key_value_heads": max(kv_heads),
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
    }


def _qwen35(meta: Metadata) -> Config:
    config = _common(meta, has_partial_rope=True)
    layers, value_heads = config["num_hidden_layers"], meta.read("ssm.time_step_rank")
    period = meta.read("full_attention_interval", 4)
    are_linear = meta.read("attention.recurrent_layers", _all_but_every(period, layers))
    config["rope_parameters"] |= {"mrope_section": meta.read("rope.dimension_sections")[:3], "mrope_interleaved": True}
    config |= {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if are_linear[index] else "full_attention" for index in range(layers)],
        "linear_conv_kernel_dim": meta.read("ssm.conv_kernel"),
        "linear_key_head_dim": meta.read("ssm.state_size"),
        "linear_num_key_heads": meta.read("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": meta.read("ssm.inner_size") // value_heads,
    }
    if meta.read("expert_count", 0):
        config |= _experts(meta) | {
            "model_type": "qwen3_5_moe_text",
            "shared_expert_intermediate_size": meta.read("expert_shared_feed_forward_length"),
            "moe_intermediate_size": meta.read("expert_feed_forward_length"),
        }
    return config


def _gpt_oss(meta: Metadata) -> Config:
    config = _common(meta) | _experts(meta, "num_local_experts")
    return config | {
        "model_type": "gpt_oss",
        "intermediate_size": meta.read("expert_feed_forward_length"),
        "sliding_window": meta.read("attention.sliding_window"),
        "layer_types": _layer_types(_all_but_every(2, config["num_hidden_layers"])),
        "quantization_config": {"quant_method": "mxfp4"},
    }


ARCHITECTURES: dict[str, Callable[[Metadata], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen2": lambda meta: _common(meta) | {"model_type": "qwen2"},
    "qwen3": lambda meta: _common(meta) | {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "lfm2": _lfm2,
    "gpt-oss": _gpt_oss,
}


def config_of(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Config:
    meta = Metadata(metadata, tensors)
    if meta.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"the GGUF architecture {meta.architecture!r} is not supported; these are: {known}")
    config = ARCHITECTURES[meta.architecture](meta)
    if meta.unread:
        raise ValueError(f"its setting {meta.architecture}.{min(meta.unread)} is not understood")
    return config

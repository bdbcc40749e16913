"""The config of transformers' for the model that a GGUF file's metadata describes."""

from collections.abc import Callable, Mapping
from typing import Any

from .file import TensorInfo, opened

Config = dict[str, Any]
_REQUIRED = object()
_LARGEST = 2**24  # of any size
_HARMLESS = {"vocab_size", "rope.scaling.finetuned", "pooling_type", "expert_group_count", "expert_group_used_count"}


class Settings:
    """The metadata of the file's architecture. One that is never asked for might change the result, and is refused."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> None:
        self.architecture, self.tensors = metadata.get("general.architecture"), tensors
        prefix = f"{self.architecture}."
        self._values = {name.removeprefix(prefix): value for name, value in metadata.items() if name.startswith(prefix)}
        self.unread = self._values.keys() - _HARMLESS

    def __call__(self, name: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(name)
        if (value := self._values.get(name, default)) is _REQUIRED:
            raise ValueError(f"its metadata lacks {self.architecture}.{name}")
        if any(
            isinstance(each, int) and not 0 <= each <= _LARGEST
            for each in (value if isinstance(value, list) else [value])
        ):
            raise ValueError(f"its {self.architecture}.{name} is {value}, which no model has")
        return value

    def only(self, name: str, allowed: Any) -> None:
        if (value := self(name, allowed)) != allowed:
            raise ValueError(f"{self.architecture}.{name} of {value} is not supported")

    def has(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.tensors)

    def values(self, name: str) -> list[float]:
        return opened(self.tensors[name])[(slice(None),)].tolist()


def _common(s: Settings, turns_whole_heads: bool = True) -> Config:
    hidden, heads, layers = (
        s("embedding_length"),
        s("attention.head_count"),
        s("block_count") - s("nextn_predict_layers", 0),
    )
    if "token_embd.weight" not in s.tensors or not 0 < layers <= len(s.tensors):
        raise ValueError(f"it lacks the tensors for an embedding and {layers:,} layers")
    head_dim = s("attention.key_length", hidden // heads)
    s.only("attention.value_length", head_dim)
    s.only("attention.causal", True)
    rope = _rope(s)
    if turns_whole_heads:
        s.only("rope.dimension_count", head_dim)
    else:
        rope["partial_rotary_factor"] = s("rope.dimension_count", head_dim) / head_dim
    return {
        "vocab_size": s.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": s("feed_forward_length", 1),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": s("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": s("context_length"),
        "rms_norm_eps": s("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in s.tensors,
    } | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


def _rope(s: Settings) -> Config:
    rope, kind = {"rope_type": "default", "rope_theta": s("rope.freq_base", 10_000.0)}, s("rope.scaling.type", "none")
    trained = s("rope.scaling.original_context_length", s("context_length"))
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"RoPE scaling of type {kind!r} is not supported")
    if (factor := s("rope.scaling.factor", 1.0)) != 1 and (kind != "none" or s("rope.scaling.type", None) is None):
        rope |= {"rope_type": "yarn" if kind == "yarn" else "linear", "factor": factor}
    if rope["rope_type"] == "yarn":
        s.only("rope.scaling.yarn_beta_fast", 32)
        s.only("rope.scaling.yarn_beta_slow", 1)
        rope["original_max_position_embeddings"] = trained
    return rope


def _experts(s: Settings, count: str = "num_experts") -> Config:
    return {count: s("expert_count"), "num_experts_per_tok": s("expert_used_count")}


def _biases(s: Settings) -> Config:
    return {"attention_bias": s.has("attn_q.bias"), "mlp_bias": s.has("ffn_up.bias")}


def _llama(s: Settings) -> Config:
    if s("expert_count", 0):
        return _common(s) | _experts(s, "num_local_experts") | {"model_type": "mixtral"}
    s.only("expert_used_count", 0)
    return _common(s) | _biases(s) | {"model_type": "llama"}


def _smollm3(s: Settings) -> Config:
    turning = s("attention.rope_pattern", None)
    return _common(s) | {"model_type": "smollm3", "no_rope_layers": turning and list(map(int, turning))}


def _granite(s: Settings) -> Config:
    s.only("rope.scaling.finetuned", True)
    s.only("expert_shared_feed_forward_length", 0)
    config = _common(s) | {"logits_scaling": s("logit_scale"), "residual_multiplier": s("residual_scale", 1.0)}
    config |= {"embedding_multiplier": s("embedding_scale", 1.0)}
    config |= {"attention_multiplier": s("attention.scale", config["head_dim"] ** -0.5)}
    if s("expert_count", 0):
        return config | _experts(s, "num_local_experts") | {"model_type": "granitemoe"}
    s.only("expert_used_count", 0)
    return config | _biases(s) | {"model_type": "granite"}


def _qwen3_moe(s: Settings) -> Config:
    experts = _experts(s) | {"moe_intermediate_size": s("expert_feed_forward_length"), "norm_topk_prob": True}
    return _common(s) | experts | {"model_type": "qwen3_moe"}


def _phi3(s: Settings) -> Config:
    """As in llama.cpp, a sliding window is ignored."""
    s("attention.sliding_window", 0)
    config: Config = _common(s, turns_whole_heads=False) | {"model_type": "phi3"}
    trained = s("rope.scaling.original_context_length", config["max_position_embeddings"])
    if "rope_factors_long.weight" in s.tensors:
        rope = {f"{kind}_factor": s.values(f"rope_factors_{kind}.weight") for kind in ("long", "short")}
        config["rope_parameters"] |= rope | {"rope_type": "longrope", "original_max_position_embeddings": trained}
        config["rope_parameters"] |= {"attention_factor": s("rope.scaling.attn_factor", 1.0)}
    return config | {"original_max_position_embeddings": trained}


def _layer_types(are_sliding: list[Any]) -> list[str]:
    return ["sliding_attention" if is_sliding else "full_attention" for is_sliding in are_sliding]


def _gemma(s: Settings, period: int, layers_of_27b: int) -> Config:
    """Only its number of layers tells the largest model, which scales its scores differently."""
    config = _common(s) | {"sliding_window": s("attention.sliding_window")}
    layers, period = config["num_hidden_layers"], s("attention.sliding_window_pattern", period)
    pattern = period if isinstance(period, list) else [(index + 1) % period for index in range(layers)]
    scalar = config["hidden_size"] // config["num_attention_heads"] if layers == layers_of_27b else config["head_dim"]
    config |= {"layer_types": _layer_types(pattern), "query_pre_attn_scalar": scalar}
    return config | {"final_logit_softcapping": s("final_logit_softcapping", 0) or None}


def _gemma2(s: Settings) -> Config:
    return _gemma(s, 2, 46) | {"model_type": "gemma2", "attn_logit_softcapping": s("attn_logit_softcapping", 50.0)}


def _two_ropes(s: Settings, full: Config) -> Config:
    sliding = {"rope_type": "default", "rope_theta": s("rope.freq_base_swa", 10_000.0)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _gemma3(s: Settings) -> Config:
    config = _gemma(s, 6, 62)
    return config | _two_ropes(s, config["rope_parameters"]) | {"model_type": "gemma3_text"}


def _gemma4(s: Settings) -> Config:
    config, are_sliding = _common(s), s("attention.sliding_window_pattern")
    widths, heads = (
        value if isinstance(value, list) else [value] * len(are_sliding)
        for value in (config["intermediate_size"], config["num_key_value_heads"])
    )
    head_dim, full = s("attention.key_length_swa"), are_sliding.index(False)
    s.only("attention.value_length_swa", head_dim)
    s.only("rope.dimension_count_swa", head_dim)
    divisors = s.values("rope_freqs.weight")  # which stop the pairs that do not turn
    rope = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    config |= _two_ropes(s, config["rope_parameters"] | rope) | {"layer_types": _layer_types(are_sliding)}
    config |= {
        "global_head_dim": config["head_dim"],
        "head_dim": head_dim,
        "sliding_window": s("attention.sliding_window"),
    }
    config |= {"num_key_value_heads": heads[are_sliding.index(True)], "num_global_key_value_heads": heads[full]}
    config |= {"attention_k_eq_v": f"blk.{full}.attn_v.weight" not in s.tensors}
    config |= {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] != widths[0]}
    config |= {
        "num_kv_shared_layers": s("attention.shared_kv_layers", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    config |= {"hidden_size_per_layer_input": s("embedding_length_per_layer_input")}
    if s("expert_count", 0):
        config |= {"enable_moe_block": True, "num_experts": s("expert_count"), "top_k_experts": s("expert_used_count")}
        config |= {"moe_intermediate_size": s("expert_feed_forward_length")}
    return config | {"model_type": "gemma4_text", "final_logit_softcapping": s("final_logit_softcapping", 0) or None}


def _lfm2(s: Settings) -> Config:
    config: Config = _common(s) | {
        "model_type": "lfm2",
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": s("shortconv.l_cache"),
    }
    heads, config["norm_eps"] = config["num_key_value_heads"], config.pop("rms_norm_eps")
    return config | {
        "num_key_value_heads": max(heads),
        "layer_types": ["full_attention" if n else "conv" for n in heads],
    }


def _qwen35(s: Settings) -> Config:
    config, heads, period = (
        _common(s, turns_whole_heads=False),
        s("ssm.time_step_rank"),
        s("full_attention_interval", 4),
    )
    layers = range(config["num_hidden_layers"])
    are_linear = s("attention.recurrent_layers", [(index + 1) % period for index in layers])
    config["rope_parameters"] |= {"mrope_section": s("rope.dimension_sections")[:3], "mrope_interleaved": True}
    config |= {"layer_types": ["linear_attention" if are_linear[index] else "full_attention" for index in layers]}
    config |= {"linear_conv_kernel_dim": s("ssm.conv_kernel"), "linear_key_head_dim": s("ssm.state_size")}
    config |= {"linear_num_key_heads": s("ssm.group_count"), "linear_num_value_heads": heads}
    config |= {"linear_value_head_dim": s("ssm.inner_size") // heads, "model_type": "qwen3_5_text"}
    if not s("expert_count", 0):
        return config
    config |= {
        "shared_expert_intermediate_size": s("expert_shared_feed_forward_length"),
        "model_type": "qwen3_5_moe_text",
    }
    return config | _experts(s) | {"moe_intermediate_size": s("expert_feed_forward_length")}


ARCHITECTURES: dict[str, Callable[[Settings], Config]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen2": lambda s: _common(s) | {"model_type": "qwen2"},
    "qwen3": lambda s: _common(s) | {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "lfm2": _lfm2,
}


def config_of(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Config:
    settings = Settings(metadata, tensors)
    if settings.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"the GGUF architecture {settings.architecture!r} is not supported; these are: {known}")
    config = ARCHITECTURES[settings.architecture](settings)
    if settings.unread:
        raise ValueError(f"its setting {settings.architecture}.{min(settings.unread)} is not understood")
    return config

"""Tiny checkpoints with the settings that published configs have, and that transformers no longer writes."""

import json

import pytest
import tiny
import torch
import transformers as hf
from quantised_files import distance

import graphswitch as gs
from graphswitch.calibration.divergence import all_logits

[IDS] = tiny.ids(24)


def yarn(factor, trained, **more):
    scaling = {"factor": factor, "original_max_position_embeddings": trained, "beta_fast": 32, "beta_slow": 1} | more
    return {"rope_scaling": scaling, "max_position_embeddings": int(factor * trained)}


_OLD = {"rope_scaling": None, "rope_theta": 1_000_000, "torch_dtype": "float32"}
_QWEN35 = {"attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
_QWEN35 |= {"mtp_use_dedicated_embeddings": False, "mamba_ssm_dtype": "float32", "output_gate_type": "swish"}
_QWEN35_ROPE = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
_QWEN35 |= {"rope_parameters": _QWEN35_ROPE | {"mrope_section": [2, 1, 1]}}
_DEEPSEEK = {"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_DEEPSEEK |= {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}
_GPT_OSS = {"experts_per_token": 2, "initial_context_length": 4096, "rope_theta": 150_000}
_DEVSTRAL = yarn(48.0, 8192, rope_type="yarn", type="yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
_LFM2 = {"block_dim": 64, "block_ff_dim": 96, "block_norm_eps": 1e-5, "block_use_swiglu": True, "conv_dim": 64}
_LFM2 |= {"conv_dim_out": 64, "num_heads": 4, "use_pos_enc": True, "tie_embedding": True}
_LFM2 |= {"block_use_xavier_init": True, "conv_use_xavier_init": True, "block_mlp_init_scale": 1.0}
_PHI4_MINI = {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False}
_PHI4_MINI |= {"attention_bias": False, "partial_rotary_factor": 0.75, "sliding_window": 262_144}
_PHI4_MINI |= {"original_max_position_embeddings": 4096, "max_position_embeddings": 131_072}
_PHI4_MINI |= {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1, 1.1, 2, 3, 4, 9]}}
_GEMMA3 = {"rope_local_base_freq": 10_000.0, "attn_logit_softcapping": None, "final_logit_softcapping": None}
_GEMMA4_ROPES = {"full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"}}
_GEMMA4_ROPES |= {"sliding_attention": {"rope_theta": 1e4, "rope_type": "default"}}
_GEMMA4 = {"expert_intermediate_size": None, "num_experts": None, "top_k_experts": None, "enable_moe_block": False}
_GEMMA4 |= {"rope_parameters": _GEMMA4_ROPES}
PUBLISHED = {
    "Llama-2-7b": ("Llama", {"rope_scaling": None, "torch_dtype": "float32"}),
    "Mixtral-8x7B": ("Mixtral", _OLD | {"sliding_window": None}),
    "Qwen2.5-1.5B": ("Qwen2", _OLD | {"use_mrope": False, "use_sliding_window": False, "layer_types": None}),
    "Qwen3-0.6B": ("Qwen3", _OLD | {"use_sliding_window": False, "layer_types": None}),
    "Qwen3-30B-A3B": ("Qwen3Moe", _OLD | {"max_window_layers": 48}),
    "Qwen3-Next-80B": ("Qwen3Next", _OLD | {"full_attention_interval": 4, "partial_rotary_factor": 0.25}),
    "Qwen3.5-27B": ("Qwen3_5", _QWEN35),
    "Qwen3.5-35B-A3B": ("Qwen3_5Moe", _QWEN35),
    "DeepSeek-V3": ("DeepseekV3", _OLD | _DEEPSEEK | yarn(40, 4096, type="yarn", mscale=1.0, mscale_all_dim=1.0)),
    "gpt-oss-20b": ("GptOss", _GPT_OSS | yarn(32.0, 4096, rope_type="yarn", truncate=False)),
    "GLM-4.7": ("Glm4Moe", _OLD | {"partial_rotary_factor": 0.5}),
    "GLM-4.7-Flash": ("Glm4MoeLite", _OLD | {"first_k_dense_replace": 1, "mlp_layer_types": None}),
    "Olmo-3.1-32B": ("Olmo3", _OLD | {"use_cache": False} | yarn(8.0, 8192, rope_type="yarn", attention_factor=1.2079)),
    "Devstral-Small-2": ("Ministral3", _OLD | _DEVSTRAL),
    "LFM2-1.2B": ("Lfm2", _OLD | _LFM2 | {"layer_types": None, "full_attn_idxs": [1]}),
    "phi-4": ("Phi3", _OLD | {"sliding_window": None, "attention_bias": False}),
    "Phi-4-mini": ("Phi3", _OLD | _PHI4_MINI),
    "gemma-3-270m": ("Gemma3", _OLD | _GEMMA3 | {"_sliding_window_pattern": 6, "use_bidirectional_attention": False}),
    "gemma-4-E2B": ("Gemma4", _GEMMA4),
    "granite-4.0-350m": ("GraniteMoeHybrid", _OLD | {"layer_types": ["attention"] * 2, "num_experts_per_tok": 0}),
    "SmolLM3-3B": ("SmolLM3", _OLD | {"use_sliding_window": False, "layer_types": ["full_attention"] * 2}),
}


@pytest.mark.parametrize("published", PUBLISHED)
def test_it_opens_on_the_decoder_with_transformers_logits(tmp_path, published):
    name, settings = PUBLISHED[published]
    tiny.model(name).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    path.write_text(json.dumps(config | settings))
    expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([IDS])).logits[0].detach()
    with gs.Engine(tmp_path, strict=True, mode="eager") as engine:
        assert distance(all_logits(engine, IDS), expected) < 1e-4
    assert "paged_attention" in engine.report.kernels

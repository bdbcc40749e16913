"""GGUF files that llama.cpp's own converter and quantiser have made, against its own logits."""

import ctypes
import subprocess
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
import tiny
import torch
from huggingface_hub import snapshot_download
from quantised_files import change_config, distance, save_mxfp4

import graphswitch as gs
from graphswitch.calibration.divergence import all_logits

pytestmark = pytest.mark.long

SOURCE = Path(__file__).parents[2] / "build/llama_cpp/source"
WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 128, "max_position_embeddings": 512}
_UNWINDOWED = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
_EXPERTS = {"moe_intermediate_size": 256}
_DELTA = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"], "head_dim": 64}
_DELTA |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_DELTA |= {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_MINISTRAL = _YARN | tiny.SHARPENING | {"factor": 64.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 16, "long_factor": [3.0] * 16}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64}
_GEMMA4 = {"head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 128}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
_GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
MODELS = {
    "Llama": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "Llama 3": ("Llama", {"rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "Mistral": ("Mistral", {"sliding_window": None}),
    "Ministral 3": ("Ministral3", {"head_dim": 64, "rope_parameters": _MINISTRAL}),
    "Mixtral": ("Mixtral", {"sliding_window": None}),
    "SmolLM3": ("SmolLM3", _UNWINDOWED | {"num_hidden_layers": 4, "no_rope_layers": None}),
    "Granite": ("Granite", {}),
    "GraniteMoe": ("GraniteMoe", {}),
    "Qwen2 with YaRN": ("Qwen2", _UNWINDOWED | {"rope_parameters": _YARN}),
    "Qwen3": ("Qwen3", _UNWINDOWED | {"head_dim": 128}),
    "Qwen3Moe": ("Qwen3Moe", _EXPERTS | {"head_dim": 64, "mlp_only_layers": [], "norm_topk_prob": True}),
    "Qwen3.5": ("Qwen3_5", _DELTA),
    "Qwen3.5 with experts": ("Qwen3_5Moe", _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 256}),
    "Phi3": ("Phi3", {"sliding_window": None, "original_max_position_embeddings": 256, "rope_parameters": _LONG}),
    "Gemma2": ("Gemma2", _GEMMA),
    "Gemma3": ("Gemma3", _GEMMA | {"num_hidden_layers": 7, "layer_types": None}),
    "Gemma4": ("Gemma4", _GEMMA4),
    "Gemma4 with experts": ("Gemma4", _GEMMA4 | _GEMMA4_EXPERTS | {"use_double_wide_mlp": False}),
    "Lfm2": ("Lfm2", {}),
    "Granite 4": ("GraniteMoeHybrid", {"shared_intermediate_size": 512, "num_experts_per_tok": 0}),
}
[IDS] = tiny.ids(40)


def converted(folder, *settings):
    script, path = Path(__file__).with_name("llama_cpp_files.py"), folder / "F32.gguf"
    subprocess.run([sys.executable, script, SOURCE, folder, path, *settings], check=True)
    return path


def quantised(source, kind):
    settings, target = llama_cpp.llama_model_quantize_default_params(), source.with_name(f"{kind}.gguf")
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.pointer(settings))
    return target


def their_logits(path, ids):
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.type_k, settings.type_v, settings.flash_attn_type = 256, 0, 0, 0  # a float32 cache
    context, batch = llama_cpp.llama_init_from_model(model, settings), llama_cpp.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for at, id_ in enumerate(ids):
        batch.token[at], batch.pos[at], batch.logits[at], batch.n_seq_id[at], batch.seq_id[at][0] = id_, at, True, 1, 0
    assert not llama_cpp.llama_decode(context, batch)
    vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    logits = torch.tensor(np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(ids), vocab)))
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return logits


def our_logits(path, ids):
    with gs.Engine(path, mode="replay", strict=True, dtype="float32") as engine:
        return all_logits(engine, ids)


@pytest.mark.parametrize("case", MODELS)
def test_each_architecture_gives_llama_cpps_logits_and_transformers(tmp_path, case):
    name, changes = MODELS[case]
    model = tiny.model(name, **WIDE | changes)
    for key, weight in model.named_parameters():  # so that a rounding is not blown up
        weight.data *= 0.3 if weight.ndim > 1 or (name == "Gemma4" and "q_norm" in key) else 1
    model.save_pretrained(tmp_path)
    if case == "Granite 4":  # as its published config has it
        change_config(tmp_path, layer_types=["attention"] * 2)
    ours = our_logits(source := converted(tmp_path), IDS)
    assert distance(ours, model(torch.tensor([IDS])).logits[0].detach()) < 1e-4
    assert distance(ours, their_logits(source, IDS)) < 3e-3  # its GELU is a table of float16
    rounded = our_logits(path := quantised(source, "Q4_K_M"), IDS)
    assert distance(rounded, their_logits(path, IDS)) < distance(rounded, ours) / 3


_ALWAYS = """block_count context_length embedding_length attention.head_count attention.head_count_kv rope.freq_base
attention.layer_norm_rms_epsilon """
_DENSE, _HEADS = "feed_forward_length ", "attention.key_length attention.value_length "
_ROUTED = "expert_count expert_used_count expert_feed_forward_length "
_SCALED = "rope.scaling.type rope.scaling.factor rope.scaling.original_context_length "
_GEMMA4_KEYS = f"""{_DENSE}{_HEADS} rope.freq_base_swa final_logit_softcapping attention.sliding_window
attention.shared_kv_layers embedding_length_per_layer_input attention.sliding_window_pattern attention.key_length_swa
attention.value_length_swa rope.dimension_count rope.dimension_count_swa """
PUBLISHED = {  # the settings of published files, which older converters wrote
    "Llama 3": f"{_DENSE} rope.dimension_count vocab_size",
    "Granite": f"{_DENSE} vocab_size rope.dimension_count attention.scale embedding_scale residual_scale logit_scale",
    "Ministral 3": f"""{_DENSE}{_HEADS}{_SCALED} rope.dimension_count rope.scaling.yarn_log_multiplier
    attention.temperature_scale""",
    "Qwen3Moe": _DENSE + _HEADS + _ROUTED,
    "Qwen3.5 with experts": f"""{_HEADS}{_ROUTED} rope.dimension_sections expert_shared_feed_forward_length
    ssm.conv_kernel ssm.state_size ssm.group_count ssm.time_step_rank ssm.inner_size full_attention_interval
    rope.dimension_count""",
    "Phi3": f"""{_DENSE} rope.scaling.original_context_length rope.dimension_count attention.sliding_window
    rope.scaling.attn_factor""",
    "Gemma3": f"{_DENSE}{_HEADS} attention.sliding_window final_logit_softcapping",
    "Gemma4": _GEMMA4_KEYS,
    "Gemma4 with experts": _GEMMA4_KEYS + _ROUTED,
    "Lfm2": f"{_DENSE} vocab_size shortconv.l_cache",
}


@pytest.mark.parametrize("case", PUBLISHED)
def test_a_file_with_only_a_published_file_s_settings_gives_transformers_logits(tmp_path, case):
    name, changes = MODELS[case]
    (model := tiny.model(name, **WIDE | changes)).save_pretrained(tmp_path)
    ours = our_logits(converted(tmp_path, *(_ALWAYS + PUBLISHED[case]).split()), IDS)
    assert distance(ours, model(torch.tensor([IDS])).logits[0].detach()) < 1e-4


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    model = save_mxfp4(tiny.model("GptOss", swiglu_limit=7.0, head_dim=64), tmp_path)
    published = f"{_ALWAYS}{_DENSE}{_HEADS}{_ROUTED}{_SCALED} attention.sliding_window"
    with gs.Engine(converted(tmp_path, *published.split()), strict=True, dtype="float32") as engine:
        ours = all_logits(engine, IDS)
    assert "mxfp4_routed_linear" in engine.report.kernels
    assert distance(ours, model(torch.tensor([IDS])).logits[0].detach()) < 1e-4
    assert distance(ours, their_logits(converted(tmp_path), IDS)) < 0.05  # it rounds the experts' inputs to 8 bits


@pytest.fixture(scope="module")
def smol_file(tmp_path_factory):
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safe*"])
    path = tmp_path_factory.mktemp("smol") / "original.gguf"
    subprocess.run([sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, "--outfile", path], check=True)
    return path


@pytest.mark.parametrize(
    ("kind", "has"),
    [
        ("F16", "F16"),
        ("BF16", "BF16"),
        ("Q8_0", "Q8_0"),
        ("Q4_0", "Q4_0"),
        ("Q4_K_M", "Q4_K"),
        ("Q5_K_M", "Q5_K"),
        ("Q6_K", "Q6_K"),
        ("Q3_K_S", "Q3_K"),
        ("IQ4_NL", "IQ4_NL"),
        ("IQ4_XS", "IQ4_XS"),
    ],
)
def test_a_real_model_in_each_type_answers_as_in_llama_cpp(smol_file, smol, kind, has):
    path, messages = quantised(smol_file, kind), [{"role": "user", "content": "What is the capital of France?"}]
    assert has in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    with gs.Engine(path, strict=True) as engine:
        [result] = engine.generate([messages], gs.SamplingParams(40))
    expected = smol[1].apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert (result.prompt_token_ids, "Paris" in result.text) == (expected, True)
    ids = expected + result.token_ids
    theirs, ours = (logits(path, ids).log_softmax(1) for logits in (their_logits, our_logits))
    assert (theirs.exp() * (theirs - ours)).sum(1).mean() < (0.02 if "Q" in kind else 1e-3)  # each rounds activations

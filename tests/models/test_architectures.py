"""Each architecture against transformers."""

import copy

import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from sweeps import graph_is_long, mostly_long
from transformers.models.olmo import modeling_olmo

import graphswitch as gs
from graphswitch.eager.cpu import forced_threads
from graphswitch.models.inspection.registry import DESCRIPTIONS

ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale": 1, "mscale_all_dim": 0.7},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | {"original_max_position_embeddings": 16},
]
CHOICES = {
    "hidden_size": [64, 48],
    "intermediate_size": [96, 7],
    "num_key_value_heads": [2, 1, 4],
    "rms_norm_eps": [1e-6, 0.1],
    "sliding_window": [6, 2, 131],
    "attention_bias": [True, False],
    "mlp_bias": [True, False],
    "tie_word_embeddings": [False, True],
    "num_experts_per_tok": [2, 1, 4],
    "norm_topk_prob": [True, False],
    "q_lora_rank": [24, None],
    "rope_interleave": [True, False],
    "n_shared_experts": [1, 2],
    "hidden_act": ["silu", "gelu"],
    "attn_logit_softcapping": [2.0, None],
    "linear_conv_kernel_dim": [4, 2],
    "linear_num_key_heads": [2, 1, 4],
    "conv_L_cache": [3, 5],
    "use_expert_bias": [True, False],
    "attention_k_eq_v": [False, True],
    "num_kv_shared_layers": [2, 1, 0],
    "hidden_size_per_layer_input": [12, 0],
    "enable_moe_block": [False, True],
    "use_qk_norm": [True, False],
    "use_sandwich_norm": [True, False],
    "use_attention_gate": [True, False],
}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, "max_position_embeddings": 16}
each_architecture = pytest.mark.parametrize("name", tiny.ARCHITECTURES)


@st.composite
def configs(draw, name):
    declared = getattr(hf, f"{name}ForCausalLM").config_class
    changes = {key: draw(st.sampled_from(values)) for key, values in CHOICES.items() if hasattr(declared, key)}
    rope = draw(st.sampled_from(ROPES[:1] if name == "Phi3" else ROPES)) | {"rope_theta": 500.0}
    if name == "Ministral3":
        rope = tiny.SHARPENING | rope
    if name == "GraniteMoeHybrid":
        changes["num_local_experts"] = draw(st.sampled_from([0, 5]))
        changes["position_embedding_type"] = draw(st.sampled_from(["rope", None]))
    if name in ("Gemma3", "Gemma4", "Gemma4Unified", "Olmo3", "Lfm3"):
        rope = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
    if name == "Gemma4":
        rope["full_attention"] = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 500.0}
        changes |= {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24, "num_global_key_value_heads": 1}
    if "linear_num_key_heads" in changes:
        changes["hidden_act"] = "silu"
    if name in ("Mixtral", "Olmo2", "Olmo3", "GraniteMoeHybrid"):
        changes["head_dim"] = 16  # which YaRN needs
    if name in ("DeepseekV3", "Glm4MoeLite"):
        del changes["num_key_value_heads"]
    changes["experts_implementation"] = "eager"  # the default takes only aligned sizes
    return changes | {"rope_parameters": rope, "max_position_embeddings": 256, "seed": draw(st.integers(0, 99))}


def assert_stock_s(model, mode, lengths):
    inputs, tokens = tiny.prompts(*lengths), tiny.prompts(*[5] * len(lengths), seed=1)["input_ids"]
    ours, theirs = (tiny.logits(model, inputs, each, **tiny.forcing(tokens)) for each in (mode, "stock"))
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=0)


@each_architecture
def test_float32_logits_equal_stock_s_on_drawn_configs(name, share):
    @settings(max_examples=share(25))
    @given(configs(name), st.sampled_from(["eager", "replay", "reference"]), st.lists(st.integers(1, 20), max_size=2))
    def check(config, mode, lengths):
        assert_stock_s(tiny.model(name, **config), mode, [140, *lengths])

    check()


@pytest.mark.parametrize("name", mostly_long(tiny.ARCHITECTURES, "DeepseekV3"))
def test_it_compiles_and_captures(name):
    with gs.mode("graph") as scope:
        assert_stock_s(tiny.model(name), "graph", [20, 3])
    assert scope.report.captures > 0


@each_architecture
def test_bfloat16_logits_are_as_close_to_float32_as_stock_s(name):
    model, inputs, tokens = (
        tiny.model(name, torch.bfloat16),
        tiny.prompts(40, 7, 19),
        tiny.prompts(*[24] * 3)["input_ids"],
    )
    truth = tiny.logits(copy.deepcopy(model).float(), inputs, "stock", **tiny.forcing(tokens))
    ours, theirs = (tiny.logits(model, inputs, each, **tiny.forcing(tokens)) for each in ("eager", "stock"))
    # The median step, since a near-tie between two experts falls on either side by chance.
    assert (ours - truth).norm(dim=-1).median() <= (theirs - truth).norm(dim=-1).median()


@each_architecture
def test_bits_do_not_depend_on_batch_chunks_prefixes_drafts_or_threads(name):
    model = tiny.model(name, torch.bfloat16, **{"sliding_window": 140} if name == "Mistral" else {})
    rows, params = (
        [tiny.ids(290)[0][:n] for n in (290, 131, 5)],
        gs.SamplingParams(9, logprobs=True, repetition_penalty=0.5),
    )
    expected = [tiny.alone(model, row, params) for row in rows]
    engine = gs.Engine(model, tiny.tokenizer(), mode="replay", max_prefill_tokens=37, block_size=7, speculate="ngram")
    with forced_threads(3):
        assert engine.generate(rows, params) == expected
    assert engine.stats.reused_tokens > 0
    assert engine.report.captures > 0


@pytest.mark.parametrize("name", ["Gemma4", "DeepseekV3", "GraniteMoe", "Qwen3_5", "dynamic"])
def test_verify_raises_no_false_alarm(name):
    model = tiny.llama(**DYNAMIC) if name == "dynamic" else tiny.model(name)
    result = gs.verify(lambda: model.generate(**tiny.prompts(14, 20), max_new_tokens=6), modes=["eager", "replay"])
    assert result.ok, str(result)


def test_under_dynamic_rope_a_request_s_length_is_its_own(mode):
    model, (short, long) = tiny.llama(**DYNAMIC), tiny.ids(6, 40)

    def run(rows, mode=mode, model=model):
        return tiny.logits(model, tiny.padded(rows), mode, max_new_tokens=14)

    results = [run([short])[0], run([long])[0], run([short])[0], *run([short, long])]
    for result, row in zip(results, (short, long, short, short, long), strict=True):
        torch.testing.assert_close(result, run([row], "stock", tiny.llama(**DYNAMIC))[0], atol=5e-5, rtol=0)
    rows, params = [long[:n] for n in (10, 30, 40, 12, 30)], gs.SamplingParams(5, logprobs=True)
    engine = gs.Engine(model, tiny.tokenizer(), block_size=4, max_batch_size=1)
    assert engine.generate(rows, params) == [tiny.alone(model, row, params) for row in rows]
    assert engine.stats.reused_tokens == 8 + 28


@graph_is_long
def test_another_architecture_can_be_registered(mode, monkeypatch):
    model = tiny.model("Olmo")
    monkeypatch.setitem(DESCRIPTIONS, "OlmoForCausalLM", None)

    @gs.models.register("OlmoForCausalLM")
    class Olmo(gs.models.LlamaLike):
        def norm(self, module):
            assert type(module) is modeling_olmo.OlmoLayerNorm
            return gs.models.Norm(ONES, 1e-5, ZEROS)

    assert_stock_s(model, mode, [9, 4])
    model.config.clip_qkv = 0.1
    with pytest.raises(gs.FallbackError, match="sets clip_qkv to"), gs.mode(invariant=True):
        tiny.generate(model, tiny.prompts(3), mode)


ONES, ZEROS = torch.ones(64), torch.zeros(64)

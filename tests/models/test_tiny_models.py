"""The "Accurate" promise, on random configs."""

import copy

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sweeps import graph_is_long

ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | {"original_max_position_embeddings": 16},
]
ACTIVATIONS = ["silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate", "relu"]


@st.composite
def llamas(draw):
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    return tiny.llama(
        seed=draw(st.integers(0, 99)),
        hidden_size=kv_heads * group * draw(st.integers(6, 14)),
        head_dim=draw(st.sampled_from([6, 16, 40])),
        num_attention_heads=kv_heads * group,
        num_key_value_heads=kv_heads,
        intermediate_size=draw(st.integers(5, 70)),
        num_hidden_layers=draw(st.integers(1, 3)),
        hidden_act=draw(st.sampled_from(ACTIVATIONS)),
        attention_bias=draw(st.booleans()),
        mlp_bias=draw(st.booleans()),
        tie_word_embeddings=draw(st.booleans()),
        rms_norm_eps=draw(st.sampled_from([1e-6, 0.1])),
        rope_parameters=draw(st.sampled_from(ROPES)) | {"rope_theta": draw(st.sampled_from([100.0, 1e5]))},
        attn_implementation=draw(st.sampled_from(["sdpa", "eager"])),
    )


@st.composite
def gpt2s(draw):
    heads = draw(st.integers(1, 4))
    return tiny.gpt2(
        seed=draw(st.integers(0, 99)),
        n_head=heads,
        n_embd=heads * draw(st.integers(7, 17)),
        n_inner=draw(st.sampled_from([None, 33])),
        n_layer=draw(st.integers(1, 3)),
        activation_function=draw(st.sampled_from(ACTIVATIONS)),
        scale_attn_weights=draw(st.booleans()),
        scale_attn_by_inverse_layer_idx=draw(st.booleans()),
        layer_norm_epsilon=draw(st.sampled_from([1e-5, 0.1])),
    )


@graph_is_long
def test_float32_logits_equal_stocks(mode, share):
    @settings(max_examples=share(12 if mode == "graph" else 40))  # each new shape is a compile
    @given(model=llamas() | gpt2s(), lengths=st.lists(st.integers(1, 150), min_size=1, max_size=3))
    def check(model, lengths):
        inputs, tokens = tiny.prompts(*lengths), tiny.prompts(*[5] * len(lengths), seed=1)["input_ids"]
        ours, theirs = (tiny.logits(model, inputs, each, **tiny.forcing(tokens)) for each in (mode, "stock"))
        torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=0)

    check()


@graph_is_long
def test_a_llama_with_gelu_gives_stocks_logits(mode):
    model, inputs = tiny.llama(hidden_act="gelu"), tiny.prompts(9, 4)
    torch.testing.assert_close(tiny.logits(model, inputs, mode), tiny.logits(model, inputs, "stock"), atol=5e-5, rtol=0)


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@graph_is_long
def test_half_precision_logits_are_as_close_to_float32_as_stocks(make, dtype, mode):
    model, inputs, tokens = make(dtype), tiny.prompts(40, 7, 19), tiny.prompts(24, 24, 24, seed=1)["input_ids"]
    truth = tiny.logits(copy.deepcopy(model).float(), inputs, "stock", **tiny.forcing(tokens))
    ours, theirs = (tiny.logits(model, inputs, each, **tiny.forcing(tokens)) for each in (mode, "stock"))
    assert (ours - truth).norm() <= (theirs - truth).norm()

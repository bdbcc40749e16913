"""Llama: RMS norms, rotary positions, grouped-query attention and a gated MLP."""

from typing import Any

from transformers.models.llama import modeling_llama as stock

from .decoder import Decoder, Layer, Norm, Rope
from .reading import Unsupported, activation_of, attention_of, check_functions, expect, linears, table_of

_FIXED_ROPE = ("default", "linear", "llama3", "yarn")  # their frequencies do not depend on the length


def describe_llama(model: stock.LlamaForCausalLM) -> Decoder:
    check_functions(stock, "apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward")
    body = expect(model.model, stock.LlamaModel)
    rotary = expect(body.rotary_emb, stock.LlamaRotaryEmbedding)
    if rotary.rope_type not in _FIXED_ROPE:
        raise Unsupported(f"RoPE of type {rotary.rope_type!r} is not supported; these are: {', '.join(_FIXED_ROPE)}")
    blocks = list(body.layers)[: body.config.num_hidden_layers]
    layers = tuple(_layer(expect(block, stock.LlamaDecoderLayer), index) for index, block in enumerate(blocks))
    head_dim = 2 * len(rotary.inv_freq)
    return Decoder(
        embedding=table_of(body.embed_tokens),
        layers=layers,
        final_norm=_norm(body.norm),
        head=linears(model.lm_head),
        kv_heads=body.config.num_key_value_heads,
        head_dim=head_dim,
        rope=Rope(rotary.inv_freq, float(rotary.attention_scaling)),
    )


def _layer(block: Any, index: int) -> Layer:
    attention, mlp = (
        attention_of(block.self_attn, stock.LlamaAttention, index),
        expect(block.mlp, stock.LlamaMLP),
    )
    qkv = linears(attention.q_proj, attention.k_proj, attention.v_proj)
    if len(qkv[1].matrix) != attention.config.num_key_value_heads * attention.head_dim:
        raise Unsupported(f"layer {index} does not have the config's number of KV heads")
    return Layer(
        attention_norm=_norm(block.input_layernorm),
        qkv=qkv,
        scale=attention.scaling,
        attention_out=linears(attention.o_proj),
        mlp_norm=_norm(block.post_attention_layernorm),
        up=linears(mlp.gate_proj, mlp.up_proj),
        activation=activation_of(mlp.act_fn),
        gated=True,
        down=linears(mlp.down_proj),
    )


def _norm(module: Any) -> Norm:
    return Norm(expect(module, stock.LlamaRMSNorm).weight, module.variance_epsilon)

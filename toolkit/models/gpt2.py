"""GPT-2: layer norms, learned positions, a plain MLP, and weights stored [in, out]."""

from typing import Any

from torch import nn
from transformers.models.gpt2 import modeling_gpt2 as stock
from transformers.pytorch_utils import Conv1D

from graphswitch.ops import Dense

from .decoder import Decoder, Layer, Norm
from .reading import Unsupported, activation_of, attention_of, check_functions, expect, linears, table_of


def describe_gpt2(model: stock.GPT2LMHeadModel) -> Decoder:
    check_functions(stock, "eager_attention_forward")
    body = expect(model.transformer, stock.GPT2Model)
    if body.config.add_cross_attention:
        raise Unsupported("GPT-2 with cross-attention is not supported")
    expect(body.drop, nn.Dropout)
    return Decoder(
        embedding=table_of(body.wte),
        layers=tuple(_layer(expect(block, stock.GPT2Block), index) for index, block in enumerate(body.h)),
        final_norm=_norm(body.ln_f),
        head=linears(model.lm_head),
        kv_heads=body.config.n_head,
        head_dim=body.config.n_embd // body.config.n_head,
        position_table=table_of(body.wpe),
    )


def _layer(block: Any, index: int) -> Layer:
    attention, mlp = attention_of(block.attn, stock.GPT2Attention, index), expect(block.mlp, stock.GPT2MLP)
    if (attention.num_heads, attention.split_size) != (attention.config.n_head, attention.config.n_embd):
        raise Unsupported(f"layer {index} does not have the config's number of heads")
    for dropout in (attention.attn_dropout, attention.resid_dropout, mlp.dropout):
        expect(dropout, nn.Dropout)
    return Layer(
        attention_norm=_norm(block.ln_1),
        qkv=_transposed(attention.c_attn),
        scale=attention.scaling,
        attention_out=_transposed(attention.c_proj),
        mlp_norm=_norm(block.ln_2),
        up=_transposed(mlp.c_fc),
        activation=activation_of(mlp.act),
        gated=False,
        down=_transposed(mlp.c_proj),
    )


def _transposed(module: Any) -> tuple[Dense]:
    return (Dense(expect(module, Conv1D).weight.T, module.bias),)


def _norm(module: Any) -> Norm:
    if expect(module, nn.LayerNorm).bias is None:
        raise Unsupported("a LayerNorm without a bias is not supported")
    return Norm(module.weight, module.eps, module.bias)

"""GPT-2: layer norms, learned positions, a plain MLP, and weights stored [in, out]."""

from typing import Any

from graphswitch.models.inspection.reading import activation_of, attention_of, expect, linears, table_of
from graphswitch.models.inspection.registry import Description, register
from graphswitch.models.parts import Attention, CacheShape, Decoder, Embedding, Head, Layer, Mlp, Norm
from graphswitch.models.unsupported import Unsupported


@register("GPT2LMHeadModel")
class Gpt2(Description):
    summary = "Layer norms, learned positions, a plain MLP"
    settings = """n_positions n_embd n_layer n_head n_inner activation_function resid_pdrop embd_pdrop attn_pdrop
    layer_norm_epsilon summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
    scale_attn_weights scale_attn_by_inverse_layer_idx reorder_and_upcast_attn"""

    def decoder(self) -> Decoder:
        body, config = expect(self.model.transformer, "GPT2Model"), self.config
        expect(body.drop, "Dropout")
        return Decoder(
            embedding=Embedding(table_of(body.wte), position_table=table_of(body.wpe)),
            layers=tuple(_layer(expect(block, "GPT2Block"), index) for index, block in enumerate(body.h)),
            final_norm=_norm(body.ln_f),
            head=Head(linears(self.model.lm_head)),
            cache=CacheShape(len(body.h), config.n_head, config.n_embd // config.n_head),
            context=len(body.wpe.weight),
        )


def _layer(block: Any, index: int) -> Layer:
    attention, mlp = attention_of(expect(block.attn, "GPT2Attention"), index), expect(block.mlp, "GPT2MLP")
    heads, hidden = attention.config.n_head, attention.config.n_embd
    if attention.num_heads != heads or attention.split_size != hidden or attention.head_dim * heads != hidden:
        raise Unsupported(f"layer {index} does not have the config's number of heads")
    for dropout in (attention.attn_dropout, attention.resid_dropout, mlp.dropout):
        expect(dropout, "Dropout")
    if attention.training and attention.attn_dropout.p:
        raise Unsupported("dropout is active; call model.eval()")
    return Layer(
        attention_norm=_norm(block.ln_1),
        attention=Attention(linears(attention.c_attn), linears(attention.c_proj), attention.scaling),
        mlp_norm=_norm(block.ln_2),
        mlp=Mlp(linears(mlp.c_fc), linears(mlp.c_proj), activation_of(mlp.act), gated=False),
        rope=None,
    )


def _norm(module: Any) -> Norm:
    if expect(module, "LayerNorm").bias is None:
        raise Unsupported("a LayerNorm without a bias is not supported")
    return Norm(module.weight, module.eps, module.bias)

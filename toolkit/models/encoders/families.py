"""How each family of encoders is read. Its embeddings, positions and pooler run their own code, which is cheap."""

import sys
from typing import Any, ClassVar

import torch
from torch import Tensor

from graphswitch.models.inspection.reading import activation_of, expect, linears, table_of
from graphswitch.models.parts import Mlp, Norm
from graphswitch.models.unsupported import Unsupported

from .forward import EncoderLayer, Positions

_COMMON_SETTINGS = """num_hidden_layers num_attention_heads intermediate_size max_position_embeddings"""
_BERT_SETTINGS = f"{_COMMON_SETTINGS} hidden_act hidden_dropout_prob attention_probs_dropout_prob layer_norm_eps"


class Family:
    """Reads a model that has no head. Raises `Unsupported` for what it cannot honour.

    Attributes:
        settings: the fields of the config class that it takes into account, or that change no result.
        inputs: the arguments of the model that go to its embeddings.
        output: the name of the class of its result, in the model's own file.
    """

    settings: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]] = ("input_ids", "inputs_embeds", "position_ids")
    output: ClassVar[str] = "BaseModelOutput"

    def __init__(self, model: Any) -> None:
        self.model = model

    def layers(self) -> tuple[EncoderLayer, ...]:
        raise NotImplementedError

    def positions(self, embeddings: Tensor, position_ids: Tensor | None) -> dict[str, Positions]:
        """For each kind of layer. Angles are [rows, length, 2, pairs]."""
        return {}

    def as_tuple(self, output: Any) -> tuple[Any, ...]:
        return tuple(output.to_tuple())

    def part(self, module: Any, name: str) -> Any:
        """The module, if it is of the model's own class of that name. Its dropouts must be torch's."""
        expect(module, type(self.model).__name__.removesuffix("Model") + name)
        return _with_plain_dropouts(module)


class Bert(Family):
    settings = f"{_BERT_SETTINGS} type_vocab_size classifier_dropout"
    inputs = (*Family.inputs, "token_type_ids")
    output = "BaseModelOutputWithPoolingAndCrossAttentions"

    def layers(self) -> tuple[EncoderLayer, ...]:
        return tuple(self._layer(self.part(each, "Layer")) for each in self.part(self.model.encoder, "Encoder").layer)

    def _layer(self, layer: Any) -> EncoderLayer:
        attention = self.part(self.part(layer.attention, "Attention").self, "SelfAttention")
        output = self.part(layer.attention.output, "SelfOutput")
        if attention.is_causal:
            raise Unsupported("it is set up as a decoder")
        return EncoderLayer(
            qkv=linears(attention.query, attention.key, attention.value),
            out=linears(output.dense),
            heads=_heads(attention.attention_head_size, attention.query, attention.key, attention.value),
            scale=attention.scaling,
            after_attention=_norm(output.LayerNorm),
            mlp=self._mlp(layer),
            after_mlp=_norm(layer.output.LayerNorm),
        )

    def _mlp(self, layer: Any) -> Mlp:
        up, down = self.part(layer.intermediate, "Intermediate"), self.part(layer.output, "Output")
        return Mlp(linears(up.dense), linears(down.dense), activation_of(up.intermediate_act_fn), gated=False)


class MpNet(Bert):
    settings = f"{_BERT_SETTINGS} relative_attention_num_buckets"
    inputs = Family.inputs
    output = "BaseModelOutputWithPooling"

    def positions(self, embeddings: Tensor, position_ids: Tensor | None) -> dict[str, Positions]:
        encoder, length = self.model.encoder, embeddings.shape[1]
        buckets = encoder.relative_position_bucket(torch.arange(1 - length, length, device="cpu"))
        return {"": Positions(bias=table_of(encoder.relative_attention_bias)[buckets].T.float().contiguous())}

    def as_tuple(self, output: Any) -> tuple[Any, ...]:
        first_two = output.last_hidden_state, output.pooler_output  # even if there is no pooler
        return first_two if output.hidden_states is None else (*first_two, output.hidden_states)

    def _layer(self, layer: Any) -> EncoderLayer:
        attention = self.part(self.part(layer.attention, "Attention").attn, "SelfAttention")
        table_of(self.model.encoder.relative_attention_bias)  # only to check it; `positions` reads it for each call
        return EncoderLayer(
            qkv=linears(attention.q, attention.k, attention.v),
            out=linears(attention.o),
            heads=_heads(attention.attention_head_size, attention.q, attention.k, attention.v),
            scale=attention.attention_head_size**-0.5,
            after_attention=_norm(layer.attention.LayerNorm),
            mlp=self._mlp(layer),
            after_mlp=_norm(layer.output.LayerNorm),
        )


class DistilBert(Family):
    settings = """max_position_embeddings sinusoidal_pos_embds n_layers n_heads dim hidden_dim dropout attention_dropout
    activation qa_dropout seq_classif_dropout"""

    def layers(self) -> tuple[EncoderLayer, ...]:
        home = sys.modules[type(self.model).__module__]
        blocks = expect(self.model.transformer, home.Transformer).layer  # by class, since torch has one of that name
        return tuple(self._layer(expect(block, "TransformerBlock")) for block in blocks)

    def _layer(self, block: Any) -> EncoderLayer:
        attention, mlp = self.part(block.attention, "SelfAttention"), _with_plain_dropouts(expect(block.ffn, "FFN"))
        qkv = attention.q_lin, attention.k_lin, attention.v_lin
        if attention.is_causal:
            raise Unsupported("it is set up as a decoder")
        return EncoderLayer(
            qkv=linears(*qkv),
            out=linears(attention.out_lin),
            heads=_heads(attention.attention_head_size, *qkv),
            scale=attention.scaling,
            after_attention=_norm(block.sa_layer_norm),
            mlp=Mlp(linears(mlp.lin1), linears(mlp.lin2), activation_of(mlp.activation), gated=False),
            after_mlp=_norm(block.output_layer_norm),
        )


class ModernBert(Family):
    """Its norms come before each part, so here a layer ends with the first norm of the next."""

    settings = f"""{_COMMON_SETTINGS} hidden_activation initializer_cutoff_factor norm_eps norm_bias cls_token_id
    sep_token_id attention_bias attention_dropout layer_types rope_parameters local_attention embedding_dropout mlp_bias
    mlp_dropout decoder_bias classifier_pooling classifier_dropout classifier_bias classifier_activation
    deterministic_flash_attn sparse_prediction sparse_pred_ignore_index"""
    inputs = ("input_ids", "inputs_embeds")

    def layers(self) -> tuple[EncoderLayer, ...]:
        layers = [self.part(layer, "EncoderLayer") for layer in self.model.layers]
        if layers:
            expect(layers[0].attn_norm, "Identity")
        norms = [*(layer.attn_norm for layer in layers[1:]), self.model.final_norm]
        return tuple(map(self._layer, layers, norms))

    def positions(self, embeddings: Tensor, position_ids: Tensor | None) -> dict[str, Positions]:
        config, (rows, length, _) = self.model.config, embeddings.shape
        if position_ids is None:
            position_ids = torch.arange(length, device="cpu")[None]
        is_near = torch.arange(1 - length, length, device="cpu").abs() <= config.sliding_window
        window = is_near.float().log().expand(config.num_attention_heads, -1)
        by_kind = {}
        for kind in set(config.layer_types):
            cos, sin = (each.chunk(2, dim=-1)[0] for each in self.model.rotary_emb(embeddings, position_ids, kind))
            angles = torch.stack([cos, sin], dim=2).float().expand(rows, -1, -1, -1)
            by_kind[kind] = Positions(window if kind == "sliding_attention" else None, angles)
        return by_kind

    def _layer(self, layer: Any, next_norm: Any) -> EncoderLayer:
        attention, mlp = self.part(layer.attn, "Attention"), self.part(layer.mlp, "MLP")
        if attention.is_causal or attention.config._attn_implementation != "sdpa":
            # The others give a padded position that has no key in its window the mean of all values, and not zeros.
            raise Unsupported("its attention is not transformers' own 'sdpa', both ways")
        return EncoderLayer(
            qkv=linears(attention.Wqkv),
            out=linears(attention.Wo),
            heads=_heads(3 * attention.head_dim, attention.Wqkv),
            scale=attention.head_dim**-0.5,
            after_attention=_norm(layer.mlp_norm),
            mlp=Mlp(linears(mlp.Wi), linears(mlp.Wo), activation_of(mlp.act)),
            after_mlp=_norm(next_norm),
            is_post_norm=False,
            kind=layer.attention_type,
        )


FAMILIES: dict[str, type[Family]] = {
    "BertModel": Bert,
    "RobertaModel": Bert,
    "XLMRobertaModel": Bert,
    "CamembertModel": Bert,
    "DistilBertModel": DistilBert,
    "MPNetModel": MpNet,
    "ModernBertModel": ModernBert,
}


def family_of(model: Any) -> type[Family] | None:
    kind = type(model)
    return FAMILIES.get(kind.__name__) if kind.__module__.startswith("transformers.models.") else None


def _heads(head_dim: int, *projections: Any) -> int:
    widths = {len(weight.matrix) for weight in linears(*projections).weights}
    if len(widths) > 1 or min(widths) % head_dim:
        raise Unsupported("its queries, keys and values do not have the same whole number of heads")
    return min(widths) // head_dim


def _norm(module: Any) -> Norm:
    if expect(module, "LayerNorm").weight is None:
        raise Unsupported("a LayerNorm without a weight is not supported")
    return Norm(module.weight, module.eps, module.bias)


def _with_plain_dropouts(module: Any) -> Any:
    for name, child in module.named_children():
        if "drop" in name and type(child) is not torch.nn.Identity:
            expect(child, "Dropout")
            if module.training and child.p:
                raise Unsupported("dropout is active; call model.eval()")
    return module

"""The dense architectures, each by how it differs from Llama."""

from typing import Any

from .llama import LlamaLike
from .parts import Attention, Embedding, Head, Layer, Mlp, Norm, Rope
from .reading import Unsupported, activation_of, expect, linears, table_of
from .registry import register


@register("MistralForCausalLM")
class Mistral(LlamaLike):
    summary = "A sliding window"
    settings = "sliding_window"

    def window(self, index: int) -> int:
        if self.config.sliding_window is not None and self.config.sliding_window < 2:
            raise Unsupported(f"a sliding_window of {self.config.sliding_window} is not supported; None turns it off")
        return self.config.sliding_window or 0


@register("Qwen2ForCausalLM")
class Qwen2(Mistral):
    summary = "Biases; a window in some layers"
    settings = "use_sliding_window max_window_layers layer_types"

    def window(self, index: int) -> int:
        if (kind := self.config.layer_types[index]) not in ("full_attention", "sliding_attention"):
            raise Unsupported(f"layers of type {kind!r} are not supported")
        return super().window(index) if kind == "sliding_attention" else 0


@register("Qwen3ForCausalLM")
class Qwen3(Qwen2):
    summary = "Norms on queries and keys"

    def head_norms(self, attention: Any) -> tuple[Norm, Norm]:
        q, k = self.norm(attention.q_norm), self.norm(attention.k_norm)
        if q.eps != k.eps:
            raise Unsupported("q_norm and k_norm have different epsilons")
        return q, k


@register("SmolLM3ForCausalLM")
class SmolLM3(Qwen2):
    summary = "Layers without RoPE"
    settings = "no_rope_layers no_rope_layer_interval"

    def layer(self, block: Any, index: int) -> Layer:
        return super().layer(block, index)._replace(rope=0 if block.self_attn.use_rope else None)


@register("GraniteForCausalLM")
class Granite(LlamaLike):
    summary = "Scaled embeddings, residuals and logits"
    settings = "embedding_multiplier logits_scaling residual_multiplier attention_multiplier"

    def embedding(self) -> Embedding:
        return super().embedding()._replace(scale=float(self.body.embedding_multiplier))

    def head(self) -> Head:
        return super().head()._replace(scale=1 / self.config.logits_scaling)

    def layer(self, block: Any, index: int) -> Layer:
        return super().layer(block, index)._replace(residual_scale=float(block.residual_multiplier))


@register("Phi3ForCausalLM")
class Phi3(Mistral):
    summary = "Fused weights, partial RoPE; LongRoPE up to its original length"
    settings = "resid_pdrop embd_pdrop original_max_position_embeddings"

    def attention(self, module: Any, index: int) -> Attention:
        if module.num_key_value_heads != self.config.num_key_value_heads:
            raise Unsupported(f"layer {index} does not have the config's number of KV heads")
        return Attention(linears(module.qkv_proj), linears(module.o_proj), module.scaling, self.window(index))

    def mlp(self, block: Any) -> Mlp:
        for dropout in (block.resid_attn_dropout, block.resid_mlp_dropout):
            expect(dropout, "Dropout")
        module = self.part(block.mlp, "MLP")
        return Mlp(linears(module.gate_up_proj), linears(module.down_proj), activation_of(module.activation_fn))


@register("Gemma3ForCausalLM")
class Gemma3(Qwen3):
    summary = "Text only: four offset norms a layer, local and global layers with a RoPE each, capped logits"
    settings = "hidden_activation query_pre_attn_scalar final_logit_softcapping"
    body_name = "TextModel"

    def embedding(self) -> Embedding:
        module = self.part(self.body.embed_tokens, "TextScaledWordEmbedding")
        return Embedding(table_of(module, type(module)), float(module.embed_scale), scales_given=False)

    def head(self) -> Head:
        cap = self.config.final_logit_softcapping
        return super().head()._replace(cap=None if cap is None else float(cap))

    def ropes(self, rotary: Any) -> tuple[Rope, ...]:
        kinds, parameters = sorted(set(self.config.layer_types)), self.config.rope_parameters
        return tuple(self.rope(rotary, rotary.rope_type[kind], parameters[kind], f"{kind}_") for kind in kinds)

    def layer(self, block: Any, index: int) -> Layer:
        layer, kinds = super().layer(block, index), self.config.layer_types
        return layer._replace(
            rope=sorted(set(kinds)).index(kinds[index]),
            after_attention=layer.mlp_norm,
            mlp_norm=self.norm(block.pre_feedforward_layernorm),
            after_mlp=self.norm(block.post_feedforward_layernorm),
        )

    def norm(self, module: Any) -> Norm:
        return Norm(self.part(module, "RMSNorm").weight, module.eps, offset=1.0)

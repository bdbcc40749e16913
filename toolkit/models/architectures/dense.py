"""The dense architectures, each by how it differs from Llama."""

from typing import Any

from graphswitch.models.inspection.reading import activation_of, attention_of, expect, linears
from graphswitch.models.inspection.registry import register
from graphswitch.models.parts import Attention, Embedding, Head, Layer, Mlp, NoNorm, Norm
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.scaling import DTYPE_NAMES

from .llama import LlamaLike


@register("MistralForCausalLM")
class Mistral(LlamaLike):
    summary = "A sliding window"
    settings = "sliding_window"

    def window(self, index: int) -> int:
        if self.config.sliding_window is not None and self.config.sliding_window < 2:
            raise Unsupported(f"a sliding_window of {self.config.sliding_window} is not supported; None turns it off")
        return self.config.sliding_window or 0


@register("Ministral3ForCausalLM")
class Ministral3(Mistral):
    summary = "Queries that grow with the position"

    def attention(self, module: Any, index: int) -> Attention:
        parameters = self.config.rope_parameters
        growth, period = parameters.get("llama_4_scaling_beta"), parameters.get("original_max_position_embeddings")
        if growth is None or growth < 0 or not isinstance(period, int) or period < 1:
            raise Unsupported(
                "it needs a llama_4_scaling_beta and an original_max_position_embeddings that are positive"
            )
        return self._plain_attention(module, index)._replace(sharpening=(float(growth), period))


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

    def head_norms(self, attention: Any) -> tuple[Norm | None, Norm | None]:
        return self._head_norms(attention.q_norm, attention.k_norm)

    def _head_norms(self, *modules: Any) -> tuple[Norm, Norm]:
        q, k = map(self.norm, modules)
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


@register("Olmo3ForCausalLM")
class Olmo3(Qwen2):
    summary = "Norms after each half of a layer and not before, and across all heads; a window in some layers"

    def layer(self, block: Any, index: int) -> Layer:
        module = attention_of(self.part(block.self_attn, "Attention"), index)
        wide_norms = self.norm(module.q_norm), self.norm(module.k_norm)
        no_norm = NoNorm(DTYPE_NAMES[self.body.norm.weight.dtype])
        return Layer(
            attention_norm=no_norm,
            attention=self._plain_attention(module, index)._replace(wide_norms=wide_norms),
            after_attention=self.norm(block.post_attention_layernorm),
            mlp_norm=no_norm,
            mlp=self.mlp(block),
            after_mlp=self.norm(block.post_feedforward_layernorm),
            rope=self._rope_of(index),
        )


@register("Olmo2ForCausalLM")
class Olmo2(Olmo3):
    summary = "OLMo 3 without windows"

    def window(self, index: int) -> int:
        return 0


@register("Phi3ForCausalLM")
class Phi3(Mistral):
    summary = "Fused weights, partial RoPE; LongRoPE"
    settings = "resid_pdrop embd_pdrop original_max_position_embeddings"

    def attention(self, module: Any, index: int) -> Attention:
        if module.num_key_value_heads != self.config.num_key_value_heads:
            raise Unsupported(f"layer {index} does not have the config's number of KV heads")
        return Attention(
            qkv=linears(module.qkv_proj), out=linears(module.o_proj), scale=module.scaling, window=self.window(index)
        )

    def _recomputes_past(self, trained: int) -> bool:
        if self.config.original_max_position_embeddings != trained:
            raise Unsupported("the config and its rope_parameters give two original_max_position_embeddings")
        return True

    def mlp(self, block: Any) -> Mlp:
        for dropout in (block.resid_attn_dropout, block.resid_mlp_dropout):
            expect(dropout, "Dropout")
        module = self.part(block.mlp, "MLP")
        return Mlp(linears(module.gate_up_proj), linears(module.down_proj), activation_of(module.activation_fn))

"""The Gemma family."""

from typing import Any

from graphswitch.models.inspection.reading import activation_of, linears, table_of
from graphswitch.models.inspection.registry import register
from graphswitch.models.parts import (
    Attention,
    CacheShape,
    Decoder,
    Embedding,
    Head,
    Layer,
    MlpAndMixture,
    Norm,
    PerLayerEmbedding,
    PerLayerInput,
    Reweighing,
    Router,
    Scalar,
)
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Dense

from .dense import Qwen2, Qwen3
from .mixtures import mixture_of


class _Gemma(Qwen2):
    settings = "hidden_activation query_pre_attn_scalar final_logit_softcapping"

    def embedding(self) -> Embedding:
        return self._scaled_embedding(self.body.embed_tokens)

    def _scaled_embedding(self, module: Any) -> Embedding:
        self.part(module, "ScaledWordEmbedding")
        return Embedding(table_of(module, type(module)), float(module.embed_scale), scales_given=False)

    def head(self) -> Head:
        cap = self.config.final_logit_softcapping
        return super().head()._replace(cap=None if cap is None else float(cap))

    def layer(self, block: Any, index: int) -> Layer:
        layer = super().layer(block, index)
        return layer._replace(
            after_attention=self.norm(block.post_attention_layernorm),
            mlp_norm=self.norm(block.pre_feedforward_layernorm),
            after_mlp=self.norm(block.post_feedforward_layernorm),
        )

    def norm(self, module: Any) -> Norm:
        return Norm(self.part(module, "RMSNorm").weight, module.eps, offset=1.0)


@register("Gemma2ForCausalLM")
class Gemma2(_Gemma):
    summary = "Four offset norms a layer, local and global layers, capped attention scores and logits"
    settings = "attn_logit_softcapping"

    def attention(self, module: Any, index: int) -> Attention:
        cap = module.attn_logit_softcapping
        if cap is not None and (self.config._attn_implementation != "eager" or cap <= 0):
            raise Unsupported("its attention would not cap the scores; load it with attn_implementation='eager'")
        return self._plain_attention(module, index)._replace(cap=None if cap is None else float(cap))


@register("Gemma3ForCausalLM")
class Gemma3(_Gemma, Qwen3):
    summary = "Gemma 2 with norms on queries and keys, and a RoPE for each kind of layer"

    def layer(self, block: Any, index: int) -> Layer:
        return super().layer(block, index)._replace(rope=self._rope_of(index))


@register("Gemma4ForCausalLM")
class Gemma4(Gemma3):
    summary = "Per-layer embeddings, shared keys and values, head sizes that differ by layer; experts beside the MLP"
    settings = """use_bidirectional_attention vocab_size_per_layer_input hidden_size_per_layer_input attention_k_eq_v
    num_kv_shared_layers enable_moe_block use_double_wide_mlp num_experts top_k_experts moe_intermediate_size"""

    def decoder(self) -> Decoder:
        self._kv_sources: dict[str, int] = {}  # for each layer type, the latest layer whose keys and values are shared
        decoder, body = super().decoder(), self.body
        has_own_inputs = self._has(body, "hidden_size_per_layer_input")
        if any((layer.own_input is None) == has_own_inputs for layer in decoder.layers):
            raise Unsupported("only some of its layers have inputs of their own")
        if not has_own_inputs:
            return decoder
        per_layer = PerLayerEmbedding(
            embedding=self._scaled_embedding(body.embed_tokens_per_layer),
            projection=linears(body.per_layer_model_projection),
            scale=float(body.per_layer_model_projection_scale),
            norm=self.norm(body.per_layer_projection_norm),
        )
        return decoder._replace(per_layer=per_layer)

    def cache_shape(self, blocks: list[Any]) -> CacheShape:
        return CacheShape(len(blocks), kv_heads=1, head_dim=1)  # each layer has its own sizes

    def attention(self, module: Any, index: int) -> Attention:
        if module.layer_type != self.config.layer_types[index]:
            raise Unsupported(f"layer {index} is not of the config's type")
        out, scale, window = linears(module.o_proj), module.scaling, self.window(index)
        if module.is_kv_shared_layer:
            if (source := self._kv_sources.get(module.layer_type)) is None or module.store_full_length_kv:
                raise Unsupported(f"layer {index} takes its keys and values from another model")
            return Attention(linears(module.q_proj), out, scale, window, q_norm=self.norm(module.q_norm), source=source)
        if module.store_full_length_kv:
            self._kv_sources[module.layer_type] = index
        qkv = linears(module.q_proj, module.k_proj, module.k_proj if module.v_proj is None else module.v_proj)
        kv_heads = len(qkv.weights[1].matrix) // module.head_dim
        q_norm, k_norm = self.head_norms(module)
        return Attention(
            qkv=qkv,
            out=out,
            scale=scale,
            window=window,
            q_norm=q_norm,
            k_norm=k_norm,
            value_eps=self._eps_of_weightless(module.v_norm),
            sizes=(kv_heads, module.head_dim),
        )

    def layer(self, block: Any, index: int) -> Layer:
        layer = super().layer(block, index)._replace(scalar=Scalar(block.layer_scalar))
        if self._has(block, "hidden_size_per_layer_input"):
            own_input = PerLayerInput(
                gate=linears(block.per_layer_input_gate),
                activation=activation_of(block.act_fn),
                out=linears(block.per_layer_projection),
                scale=float(self.body.per_layer_input_scale),
                norm=self.norm(block.post_per_layer_input_norm),
            )
            if own_input.out.weights[0].bias is not None:
                raise Unsupported("a bias on per_layer_projection is not supported")
            layer = layer._replace(own_input=own_input)
        return layer._replace(mlp=self._with_experts(block)) if self._has(block, "enable_moe_block") else layer

    def _has(self, module: Any, feature: str) -> bool:
        return bool(getattr(module, feature))

    def _with_experts(self, block: Any) -> MlpAndMixture:
        gate = self.part(block.router, "Router")
        (weight,), adapters = linears(gate.proj)
        if adapters or weight.bias is not None:
            raise Unsupported("a router takes no adapter or bias")
        mixture = mixture_of(self, Router(Dense(weight.matrix), self.config.top_k_experts), block.experts)
        return MlpAndMixture(
            mlp=self.gated_mlp(block.mlp),
            after_mlp=self.norm(block.post_feedforward_layernorm_1),
            router_norm=Norm(gate.scale, self._eps_of_weightless(gate.norm)),
            router_scale=float(gate.scalar_root_size),
            mixture_norm=self.norm(block.pre_feedforward_layernorm_2),
            mixture=mixture._replace(reweighing=Reweighing(floor=0.0, scales=gate.per_expert_scale)),
            after_mixture=self.norm(block.post_feedforward_layernorm_2),
        )

    def norm(self, module: Any) -> Norm:
        if not self.part(module, "RMSNorm").with_scale:
            raise Unsupported("a norm has had its weight turned off")
        return Norm(module.weight, _epsilon(module))

    def _eps_of_weightless(self, module: Any) -> float:
        """The epsilon of a norm with no weight."""
        if self.part(module, "RMSNorm").with_scale:
            raise Unsupported("a norm has been given a weight")
        return _epsilon(module)


def _epsilon(norm: Any) -> float:
    """The attribute's name depends on the version of transformers."""
    return float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)


@register("Gemma4UnifiedForCausalLM")
class Gemma4Unified(Gemma4):
    summary = "Gemma 4 without per-layer embeddings or experts"

    def _has(self, module: Any, feature: str) -> bool:
        return False

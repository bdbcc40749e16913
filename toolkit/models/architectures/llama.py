"""Llama: RMS norms, rotary positions, grouped-query attention and a gated MLP. The other descriptions change a part."""

import re
import sys
from typing import Any, ClassVar

from graphswitch.models.inspection.reading import activation_of, attention_of, expect, linears, table_of
from graphswitch.models.inspection.registry import Description, register
from graphswitch.models.parts import (
    Attention,
    CacheShape,
    Decoder,
    DynamicScaling,
    Embedding,
    Head,
    LatentAttention,
    Layer,
    LongRope,
    Mixture,
    Mlp,
    Norm,
    Rope,
)
from graphswitch.models.unsupported import Unsupported

from .rotary import axes_of, long_frequencies

_FIXED_ROPE = ("default", "linear", "llama3", "yarn", "proportional")  # their frequencies do not depend on the length


@register("LlamaForCausalLM")
class LlamaLike(Description):
    """For models laid out as transformers' Llama. Each method reads one kind of module, and may be overridden."""

    summary = "RMS norms, RoPE, grouped-query attention, a gated MLP"
    settings = """intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act
    max_position_embeddings rms_norm_eps pretraining_tp rope_parameters attention_bias attention_dropout mlp_bias"""
    body_name: ClassVar[str] = "Model"
    _final_norm: ClassVar[str] = "norm"

    def __init__(self, model: Any, body: Any = None) -> None:
        """`body` is the language model inside a multimodal one."""
        super().__init__(model)
        model_class = type(model if body is None else body)
        self._modeling_module = sys.modules[model_class.__module__]
        self._class_prefix = re.sub("ForCausalLM$|(Text)?Model$", "", model_class.__name__)
        self.body = self.part(model.model if body is None else body, self.body_name)
        if body is not None:
            self.config = body.config
        self._context = self.config.max_position_embeddings

    def part(self, module: Any, name: str) -> Any:
        """The module, if it is of the model's own class of that name: "MLP" for Llama means `LlamaMLP`."""
        class_name, text_class_name = f"{self._class_prefix}{name}", f"{self._class_prefix}Text{name}"
        if self._modeling_module.__name__.startswith("transformers."):
            return expect(module, text_class_name if hasattr(self._modeling_module, text_class_name) else class_name)
        users_class = getattr(self._modeling_module, class_name, None)
        return module if users_class is None else expect(module, users_class)

    def decoder(self) -> Decoder:
        blocks = list(self.body.layers)[: self.config.num_hidden_layers]
        layers = tuple(self.layer(self.part(block, "DecoderLayer"), index) for index, block in enumerate(blocks))
        rotary = self._rotary()
        ropes = () if rotary is None else self.ropes(self.part(rotary, "RotaryEmbedding"))  # may lengthen `_context`
        return Decoder(
            cache=self.cache_shape(blocks),
            final_norm=self.norm(getattr(self.body, self._final_norm)),
            embedding=self.embedding(),
            layers=layers,
            head=self.head(),
            ropes=ropes,
            context=self._context,
        )

    def _rotary(self) -> Any:
        return self.body.rotary_emb

    def embedding(self) -> Embedding:
        return Embedding(table_of(self.body.embed_tokens))

    def head(self) -> Head:
        return Head(linears(self.model.lm_head))

    def cache_shape(self, blocks: list[Any]) -> CacheShape:
        head_dim = next((block.self_attn.head_dim for block in blocks if hasattr(block, "self_attn")), 1)
        return CacheShape(len(blocks), self.config.num_key_value_heads, head_dim)

    def ropes(self, rotary: Any) -> tuple[Rope, ...]:
        parameters = self.config.rope_parameters
        if isinstance(rotary.rope_type, dict):  # each kind of layer has its own
            return tuple(self.rope(rotary, rotary.rope_type[key], parameters[key], f"{key}_") for key in self._kinds())
        if rotary.rope_type in ("linear", "yarn"):  # a config's length may be that from before the scaling
            trained = parameters.get("original_max_position_embeddings") or self._context
            self._context = max(self._context, int(trained * (parameters.get("factor") or 1)))
        return (self.rope(rotary, rotary.rope_type, parameters),)

    def _kinds(self) -> list[str]:
        return sorted(set(self.config.layer_types) - {"conv"})

    def _rope_of(self, index: int) -> int:
        """Which of `ropes` a layer takes."""
        has_several = isinstance(self._rotary().rope_type, dict)
        return self._kinds().index(self.config.layer_types[index]) if has_several else 0

    def rope(self, rotary: Any, kind: str, parameters: dict[str, Any], prefix: str = "") -> Rope:
        """The frequencies come from the model's buffer, since `half()` rounds them."""
        scale, config = float(getattr(rotary, prefix + "attention_scaling")), self.config
        if kind in _FIXED_ROPE:
            return Rope(getattr(rotary, prefix + "inv_freq"), scale, axes=axes_of(rotary))
        if kind not in ("dynamic", "longrope") or axes_of(rotary):
            raise Unsupported(f"RoPE of type {kind!r} is not supported; these are: {', '.join(_FIXED_ROPE)}")
        inv_freq, trained = getattr(rotary, prefix + "original_inv_freq"), config.max_position_embeddings
        if kind == "longrope":
            trained = parameters["original_max_position_embeddings"]
            long = LongRope(long_frequencies(rotary, prefix, trained), trained, self._recomputes_past(trained))
            return Rope(inv_freq, scale, long=long)
        scaling = DynamicScaling(
            rule=kind,
            base=float(parameters["rope_theta"]),
            trained=trained,
            factor=float(parameters["factor"]),
            unit=trained,
        )
        self._context = int(trained * max(scaling.factor, 1))
        return Rope(inv_freq, scale, stretch=scaling)

    def _recomputes_past(self, trained: int) -> bool:
        """Whether, with LongRoPE, a sequence that outgrows the trained length is computed again."""
        return False

    def layer(self, block: Any, index: int) -> Layer:
        attention = self.attention(attention_of(self.part(block.self_attn, "Attention"), index), index)
        return Layer(
            attention_norm=self.norm(block.input_layernorm),
            attention=attention,
            mlp_norm=self.norm(block.post_attention_layernorm),
            mlp=self.mlp(block),
        )

    def attention(self, module: Any, index: int) -> Attention | LatentAttention:
        return self._plain_attention(module, index)

    def _plain_attention(self, module: Any, index: int, out: str = "o_proj") -> Attention:
        qkv = linears(module.q_proj, module.k_proj, module.v_proj)
        if len(qkv.weights[1].matrix) != self.config.num_key_value_heads * module.head_dim:
            raise Unsupported(f"layer {index} does not have the config's number of KV heads")
        q_norm, k_norm = self.head_norms(module)
        return Attention(
            qkv=qkv,
            out=linears(getattr(module, out)),
            scale=module.scaling,
            window=self.window(index),
            q_norm=q_norm,
            k_norm=k_norm,
        )

    def window(self, index: int) -> int:
        """How many tokens a query of that layer sees, or 0 for all."""
        return 0

    def head_norms(self, attention: Any) -> tuple[Norm | None, Norm | None]:
        return None, None

    def mlp(self, block: Any) -> Mlp | Mixture:
        return self.gated_mlp(block.mlp)

    def gated_mlp(self, module: Any) -> Mlp:
        self.part(module, "MLP")
        return Mlp(linears(module.gate_proj, module.up_proj), linears(module.down_proj), activation_of(module.act_fn))

    def norm(self, module: Any) -> Norm:
        return Norm(self.part(module, "RMSNorm").weight, module.variance_epsilon)

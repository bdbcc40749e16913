"""The architectures in which most layers have a recurrence in place of attention."""

from typing import Any

from torch import Tensor, nn

from graphswitch.models.inspection.reading import attention_of, expect, linears
from graphswitch.models.inspection.registry import register
from graphswitch.models.parts import (
    Attention,
    DeltaNet,
    DeltaRule,
    Layer,
    Linear,
    Mixture,
    Mlp,
    Norm,
    Reweighing,
    Router,
    ShortConv,
)
from graphswitch.models.sharding import by_outputs
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Dense

from .dense import Qwen3
from .mixtures import EXPERT_SETTINGS, Qwen3Moe, mixture_of


def _conv_weight(module: Any, index: int, conv: Any) -> Tensor:
    """[channels, taps], of a depthwise convolution."""
    if module.layer_idx != index:
        raise Unsupported(f"layer {index} has layer_idx {module.layer_idx}; renumber the layers")
    if expect(conv, "Conv1d").weight.shape[1:] != (1, conv.kernel_size[0]):
        raise Unsupported(f"the convolution of layer {index} is not depthwise")
    weight: Tensor = conv.weight[:, 0]
    return weight


@register("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM")
class Qwen35(Qwen3Moe):
    summary = "Gated delta net, gated attention, partial and multimodal RoPE; dense, or experts with a gated shared one"
    settings = """linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
    linear_num_value_heads shared_expert_intermediate_size"""

    def layer(self, block: Any, index: int) -> Layer:
        if block.block_type != self.config.layer_types[index]:
            raise Unsupported(f"layer {index} is not of the config's type")
        if block.block_type != "linear_attention":
            return super().layer(block, index)
        return Layer(
            attention_norm=self.norm(block.input_layernorm),
            attention=self._delta_net(self.part(block.linear_attn, "GatedDeltaNet"), index),
            mlp_norm=self.norm(block.post_attention_layernorm),
            mlp=self.mlp(block),
            rope=None,
        )

    def _delta_net(self, module: Any, index: int) -> DeltaNet:
        norm = self.part(module.norm, "RMSNormGated")
        if not {module.activation, getattr(norm, "activation", "silu")} <= {"silu", "swish"}:
            raise Unsupported("a delta net's activations must be SiLU")
        weight = _conv_weight(module, index, module.conv1d)
        if module.conv1d.bias is not None or module.head_v_dim != len(norm.weight):
            raise Unsupported(f"layer {index} does not have the config's sizes")
        rule = DeltaRule(module.A_log, module.dt_bias, norm.weight, norm.variance_epsilon)
        return DeltaNet(self._projections(module), linears(module.out_proj), weight, module.head_k_dim, rule)

    def _projections(self, module: Any) -> Linear:
        return linears(module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)

    def attention(self, module: Any, index: int) -> Attention:
        return self._plain_attention(module, index)._replace(is_gated=True)

    def window(self, index: int) -> int:
        return 0

    def norm(self, module: Any) -> Norm:
        return Norm(self.part(module, "RMSNorm").weight, module.eps, offset=1.0)


@register("Qwen3NextForCausalLM")
class Qwen3Next(Qwen35):
    summary = "As Qwen3.5, with fused projections"

    def _projections(self, module: Any) -> Linear:
        """Its weights hold q, k, v and z for each key head in turn, and likewise b and a."""
        key_heads, values_per_key = module.num_k_heads, module.num_v_heads // module.num_k_heads
        key_rows, value_rows = module.head_k_dim, values_per_key * module.head_v_dim
        qkvz_rows, ba_rows = [key_rows, key_rows, value_rows, value_rows], [values_per_key, values_per_key]
        spans, weight_start = [], 0
        for part_rows in (qkvz_rows, ba_rows):
            head_rows = sum(part_rows)
            for part, rows in enumerate(part_rows):
                for head in range(key_heads):
                    start = weight_start + head * head_rows + sum(part_rows[:part])
                    spans.append(range(start, start + rows))
            weight_start += key_heads * head_rows
        return by_outputs(linears(module.in_proj_qkvz, module.in_proj_ba), *spans)


@register("Lfm2ForCausalLM", "Lfm2MoeForCausalLM")
class Lfm2(Qwen3):
    summary = "Gated short convolutions; dense, or experts with a choice-only bias"
    settings = f"""{EXPERT_SETTINGS} norm_eps conv_bias conv_L_cache block_multiple_of block_ffn_dim_multiplier
    block_auto_adjust_ff_dim full_attn_idxs moe_intermediate_size num_dense_layers num_experts use_expert_bias
    routed_scaling_factor norm_topk_prob"""
    _final_norm = "embedding_norm"

    def _rotary(self) -> Any:
        """With experts, older transformers has another name for it."""
        return super()._rotary() if hasattr(self.body, "rotary_emb") else self.body.pos_emb

    def layer(self, block: Any, index: int) -> Layer:
        if (self.config.layer_types[index] != "conv") != block.is_attention_layer:
            raise Unsupported(f"layer {index} is not of the config's type")
        first_norm, mlp_norm, mlp = self.norm(block.operator_norm), self.norm(block.ffn_norm), self.mlp(block)
        if block.is_attention_layer:
            module = attention_of(self.part(block.self_attn, "Attention"), index)
            return Layer(first_norm, self.attention(module, index), mlp_norm, mlp, self._rope_of(index))
        module = self.part(block.conv, "ShortConv")
        weight = _conv_weight(module, index, module.conv)
        conv = ShortConv(linears(module.in_proj), linears(module.out_proj), weight, module.conv.bias)
        return Layer(first_norm, conv, mlp_norm, mlp, rope=None)

    def attention(self, module: Any, index: int) -> Attention:
        if (kind := self.config.layer_types[index]) != "full_attention":
            raise Unsupported(f"layers of type {kind!r} are not supported")
        return self._plain_attention(module, index, out="out_proj")

    def head_norms(self, attention: Any) -> tuple[Norm, Norm]:
        return self._head_norms(attention.q_layernorm, attention.k_layernorm)

    def mlp(self, block: Any) -> Mlp | Mixture:
        module = block.feed_forward
        if not hasattr(module, "experts"):
            self.part(module, "MLP")
            return Mlp(linears(module.w1, module.w3), linears(module.w2), "silu")
        gate = self.part(self.part(module, "SparseMoeBlock").gate, "TopKRouter")
        scale = float(gate.routed_scaling_factor)
        router = Router(
            weight=Dense(gate.weight),
            top_k=gate.top_k,
            scoring="sigmoid",
            normalise=False,
            scale=1.0 if gate.norm_topk_prob else scale,
            bias=module.expert_bias if gate.use_expert_bias else None,
        )
        mixture = mixture_of(self, router, module.experts)
        if gate.norm_topk_prob:
            return mixture._replace(reweighing=Reweighing(floor=1e-6, scale=scale))
        return mixture


@register("Lfm3ForCausalLM")
class Lfm3(Lfm2):
    summary = "LFM2 with four norms a layer, local and global layers, and a gate for each head"
    settings = "use_sandwich_norm use_attention_gate"

    def layer(self, block: Any, index: int) -> Layer:
        after_attention, after_mlp = (
            None if type(module) is nn.Identity else self.norm(module)
            for module in (block.post_operator_norm, block.post_ffn_norm)
        )
        return super().layer(block, index)._replace(after_attention=after_attention, after_mlp=after_mlp)

    def attention(self, module: Any, index: int) -> Attention:
        gate = None if module.g_proj is None else linears(module.g_proj)
        return self._plain_attention(module, index)._replace(head_gate=gate)

    def head_norms(self, attention: Any) -> tuple[Norm, Norm]:
        return self._head_norms(attention.q_norm, attention.k_norm)

"""The mixtures of experts that transformers has."""

from typing import Any

from torch.nn import functional

from graphswitch.models.inspection.provenance import is_library_code
from graphswitch.models.inspection.reading import activation_of, linears
from graphswitch.models.inspection.registry import register
from graphswitch.models.parts import Attention, CacheShape, LatentAttention, Layer, Mixture, Mlp, Mxfp4, Norm, Router
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Dense

from .dense import Granite, Mistral, Qwen2, Qwen3
from .llama import LlamaLike

EXPERT_SETTINGS = "num_local_experts num_experts_per_tok output_router_logits router_aux_loss_coef"
_PLAIN_KERNELS = (None, "eager", "auto", "batched_mm", "grouped_mm")


def _check_experts(description: LlamaLike, experts: Any, **flags: bool) -> None:
    description.part(experts, "Experts")
    for name, value in ({"has_gate": True, "has_bias": False, "is_transposed": False} | flags).items():
        if getattr(experts, name, value) != value:
            raise Unsupported(f"its experts' {name} has been changed")
    if (kernels := experts.config._experts_implementation) not in _PLAIN_KERNELS:
        raise Unsupported(f"experts_implementation {kernels!r} is not supported")
    if getattr(experts, "_is_expert_parallel", False) or not is_library_code(experts._apply_gate):
        raise Unsupported("experts that are split over ranks, or patched, are not supported")


def mixture_of(description: LlamaLike, router: Router, experts: Any, shared: Mlp | None = None) -> Mixture:
    _check_experts(description, experts)
    activation = "silu" if experts.act_fn is functional.silu else activation_of(experts.act_fn)
    return Mixture(router, (Dense(experts.gate_up_proj),), (Dense(experts.down_proj),), activation, shared)


def _top_k_mixture(description: LlamaLike, gate: Any, experts: Any, normalise: bool = True) -> Mixture:
    description.part(gate, "TopKRouter")
    return mixture_of(description, Router(Dense(gate.weight), gate.top_k, normalise=normalise), experts)


def _is_empty(mlp: Mlp) -> bool:
    """With no shared experts, transformers makes an MLP of width 0."""
    return len(mlp.up.weights[0].matrix) == 0


@register("GraniteMoeForCausalLM")
class GraniteMoe(Granite):
    summary = "Granite with experts"
    settings = EXPERT_SETTINGS

    def mlp(self, block: Any) -> Mlp | Mixture:
        return self._experts(block)

    def _experts(self, block: Any) -> Mixture:
        module = self.part(block.block_sparse_moe, "MoE")
        return _top_k_mixture(self, module.router, module.experts)


@register("GraniteMoeHybridForCausalLM")
class Granite4(GraniteMoe):
    summary = "Granite 4 without Mamba layers: dense, or experts with a shared one"
    settings = """shared_intermediate_size position_embedding_type layer_types time_step_limit mamba_n_heads
    mamba_n_groups mamba_d_state mamba_d_head mamba_d_conv mamba_expand mamba_chunk_size mamba_conv_bias
    mamba_proj_bias"""

    def layer(self, block: Any, index: int) -> Layer:
        if block.mamba is not None:
            raise Unsupported("its Mamba layers are not built in")
        return super().layer(block, index)._replace(rope=None if self._rotary() is None else 0)

    def mlp(self, block: Any) -> Mlp | Mixture:
        module = self.part(block.shared_mlp, "MLP")
        shared = Mlp(linears(module.input_linear), linears(module.output_linear), activation_of(module.activation))
        if not block.has_experts:
            return shared
        return self._experts(block)._replace(shared=None if _is_empty(shared) else shared)


@register("MixtralForCausalLM")
class Mixtral(Mistral):
    summary = "Mistral with experts"
    settings = EXPERT_SETTINGS + " router_jitter_noise"

    def mlp(self, block: Any) -> Mixture:
        module = self.part(block.mlp, "SparseMoeBlock")
        if module.training and module.jitter_noise > 0:
            raise Unsupported("the router's jitter is active; call model.eval()")
        return _top_k_mixture(self, module.gate, module.experts)


@register("Qwen3MoeForCausalLM")
class Qwen3Moe(Qwen3):
    summary = "Qwen3 with experts in some or all layers"
    settings = EXPERT_SETTINGS + " decoder_sparse_step moe_intermediate_size num_experts norm_topk_prob mlp_only_layers"

    def window(self, index: int) -> int:
        return Mistral.window(self, index)

    def mlp(self, block: Any) -> Mlp | Mixture:
        if not hasattr(module := block.mlp, "experts"):
            return super().mlp(block)
        gate = self.part(module, "SparseMoeBlock").gate
        normalise = bool(getattr(gate, "norm_topk_prob", True))  # later models always normalise
        mixture = _top_k_mixture(self, gate, module.experts, normalise)
        if not hasattr(module, "shared_expert"):
            return mixture
        shared = self.gated_mlp(module.shared_expert)
        if _is_empty(shared):
            return mixture
        return mixture._replace(shared=shared, shared_gate=linears(module.shared_expert_gate))


class _GroupedExperts(LlamaLike):
    settings = f"""{EXPERT_SETTINGS} moe_intermediate_size n_shared_experts n_routed_experts routed_scaling_factor
    n_group topk_group first_k_dense_replace mlp_layer_types norm_topk_prob num_mtp_layers"""

    def mlp(self, block: Any) -> Mlp | Mixture:
        if not hasattr(block.mlp, "experts"):
            return super().mlp(block)
        gate = self.part(self.part(block.mlp, "MoE").gate, "TopkRouter")
        router = Router(
            weight=Dense(gate.weight),
            top_k=gate.top_k,
            scoring="sigmoid",
            normalise=bool(gate.norm_topk_prob),
            scale=float(gate.routed_scaling_factor),
            bias=gate.e_score_correction_bias,
            groups=gate.num_group,
            kept_groups=gate.topk_group,
        )
        if gate.top_k * gate.num_group > gate.topk_group * len(gate.weight):
            raise Unsupported("the router picks more experts than its kept groups have")
        shared = self.gated_mlp(block.mlp.shared_experts)
        return mixture_of(self, router, block.mlp.experts, None if _is_empty(shared) else shared)


@register("Glm4MoeForCausalLM")
class Glm4Moe(_GroupedExperts, Qwen3):
    summary = "DeepSeek's routing; partial RoPE"
    settings = "use_qk_norm"

    def window(self, index: int) -> int:
        return 0

    def head_norms(self, attention: Any) -> tuple[Norm | None, Norm | None]:
        return super().head_norms(attention) if attention.use_qk_norm else (None, None)


@register("DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM")
class DeepseekV3(_GroupedExperts):
    summary = "One latent cache; grouped `noaux_tc` routing; shared experts"
    settings = "kv_lora_rank q_lora_rank qk_rope_head_dim v_head_dim qk_nope_head_dim rope_interleave"

    def cache_shape(self, blocks: list[Any]) -> CacheShape:
        rank = self.config.kv_lora_rank
        return CacheShape(len(blocks), kv_heads=1, head_dim=rank + self.config.qk_rope_head_dim, latent=rank)

    def attention(self, module: Any, index: int) -> LatentAttention:
        (kv_b,), adapters = linears(module.kv_b_proj)
        if adapters or kv_b.bias is not None or module.num_key_value_groups != 1:
            raise Unsupported("latent attention takes no adapter or bias on kv_b_proj, and no grouped KV heads")
        nope_dim = module.qk_nope_head_dim
        if (
            len(kv_b.matrix) != module.num_heads * (nope_dim + module.v_head_dim)
            or module.kv_lora_rank != self.config.kv_lora_rank
            or module.qk_rope_head_dim != self.config.qk_rope_head_dim
        ):
            raise Unsupported(f"layer {index} does not have the config's sizes")
        by_head = kv_b.matrix.unflatten(0, (module.num_heads, -1))  # [heads, key dims + value dims, rank]
        return LatentAttention(
            q_down=None if module.q_lora_rank is None else (linears(module.q_a_proj), self.norm(module.q_a_layernorm)),
            q=linears(module.q_proj if module.q_lora_rank is None else module.q_b_proj),
            kv=linears(module.kv_a_proj_with_mqa),
            kv_norm=self.norm(module.kv_a_layernorm),
            into_latent=Dense(by_head[:, :nope_dim].mT),
            out_of_latent=Dense(by_head[:, nope_dim:]),
            out=linears(module.o_proj),
            scale=module.scaling,
            interleaved=bool(self.config.rope_interleave),
        )


@register("GptOssForCausalLM")
class GptOss(Qwen2):
    summary = "Attention sinks, clamped SwiGLU, experts with biases; MXFP4"
    settings = EXPERT_SETTINGS + " swiglu_alpha swiglu_limit"

    def attention(self, module: Any, index: int) -> Attention:
        return self._plain_attention(module, index)._replace(sinks=module.sinks)

    def mlp(self, block: Any) -> Mixture:
        module = self.part(block.mlp, "MLP")
        gate, experts = self.part(module.router, "TopKRouter"), module.experts
        _check_experts(self, experts, has_bias=True, is_transposed=True)
        return Mixture(
            router=Router(Dense(gate.weight, gate.bias), gate.top_k),
            up=(self._stack(experts, "gate_up_proj"),),
            down=(self._stack(experts, "down_proj"),),
            activation="silu",
            clamp=(float(experts.alpha), float(experts.limit)),
        )

    def _stack(self, experts: Any, name: str) -> Dense | Mxfp4:
        bias = getattr(experts, f"{name}_bias")
        if hasattr(experts, name):
            return Dense(getattr(experts, name).mT, bias)
        return Mxfp4(getattr(experts, f"{name}_blocks"), getattr(experts, f"{name}_scales"), bias)

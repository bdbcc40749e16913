"""The mixtures of experts that transformers has."""

from typing import Any

from torch.nn import functional

from graphswitch.models.inspection.provenance import is_library_code
from graphswitch.models.inspection.reading import activation_of, linears
from graphswitch.models.inspection.registry import register
from graphswitch.models.parts import Attention, CacheShape, LatentAttention, Mixture, Mlp, Mxfp4, Router
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Dense

from .dense import Granite, Mistral, Qwen2, Qwen3
from .llama import LlamaLike

EXPERT_SETTINGS = "num_local_experts num_experts_per_tok output_router_logits router_aux_loss_coef"
_PLAIN_KERNELS = (None, "eager", "auto", "batched_mm", "grouped_mm")


def _check_experts(reader: LlamaLike, experts: Any, **flags: bool) -> None:
    reader.part(experts, "Experts")
    for name, value in ({"has_gate": True, "has_bias": False, "is_transposed": False} | flags).items():
        if getattr(experts, name, value) != value:
            raise Unsupported(f"its experts' {name} has been changed")
    if (kernels := experts.config._experts_implementation) not in _PLAIN_KERNELS:
        raise Unsupported(f"experts_implementation {kernels!r} is not supported")
    if getattr(experts, "_is_expert_parallel", False) or not is_library_code(experts._apply_gate):
        raise Unsupported("experts that are split over ranks, or patched, are not supported")


def mixture_of(reader: LlamaLike, router: Router, experts: Any, shared: Mlp | None = None) -> Mixture:
    _check_experts(reader, experts)
    activation = "silu" if experts.act_fn is functional.silu else activation_of(experts.act_fn)
    return Mixture(router, (Dense(experts.gate_up_proj),), (Dense(experts.down_proj),), activation, shared)


def _top_k_mixture(reader: LlamaLike, gate: Any, experts: Any, normalise: bool = True) -> Mixture:
    reader.part(gate, "TopKRouter")
    return mixture_of(reader, Router(Dense(gate.weight), gate.top_k, normalise=normalise), experts)


@register("GraniteMoeForCausalLM")
class GraniteMoe(Granite):
    summary = "Granite with experts"
    settings = EXPERT_SETTINGS

    def mlp(self, block: Any) -> Mixture:
        module = self.part(block.block_sparse_moe, "MoE")
        return _top_k_mixture(self, module.router, module.experts)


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
        if not len(shared.up.weights[0].matrix):
            return mixture
        return mixture._replace(shared=shared, shared_gate=linears(module.shared_expert_gate))


@register("DeepseekV3ForCausalLM")
class DeepseekV3(LlamaLike):
    summary = "One latent cache; grouped `noaux_tc` routing; shared experts"
    settings = f"""{EXPERT_SETTINGS} moe_intermediate_size n_shared_experts n_routed_experts routed_scaling_factor
    n_group topk_group first_k_dense_replace norm_topk_prob num_mtp_layers kv_lora_rank q_lora_rank qk_rope_head_dim
    v_head_dim qk_nope_head_dim rope_interleave"""

    def cache_shape(self, blocks: list[Any]) -> CacheShape:
        rank = self.config.kv_lora_rank
        return CacheShape(len(blocks), 1, rank + self.config.qk_rope_head_dim, rank)

    def attention(self, module: Any, index: int) -> LatentAttention:
        ((expansion, bias),), adapters = linears(module.kv_b_proj)
        if adapters or bias is not None or module.num_key_value_groups != 1:
            raise Unsupported("latent attention takes no adapter or bias on kv_b_proj, and no grouped KV heads")
        plain, sizes = module.qk_nope_head_dim, (self.config.kv_lora_rank, self.config.qk_rope_head_dim)
        is_whole = len(expansion) == module.num_heads * (plain + module.v_head_dim)
        if not is_whole or (module.kv_lora_rank, module.qk_rope_head_dim) != sizes:
            raise Unsupported(f"layer {index} does not have the config's sizes")
        by_head = expansion.unflatten(0, (module.num_heads, -1))
        return LatentAttention(
            q_down=None if module.q_lora_rank is None else (linears(module.q_a_proj), self.norm(module.q_a_layernorm)),
            q=linears(module.q_proj if module.q_lora_rank is None else module.q_b_proj),
            kv=linears(module.kv_a_proj_with_mqa),
            kv_norm=self.norm(module.kv_a_layernorm),
            into_latent=Dense(by_head[:, :plain].mT),
            out_of_latent=Dense(by_head[:, plain:]),
            out=linears(module.o_proj),
            scale=module.scaling,
            interleaved=bool(self.config.rope_interleave),
        )

    def mlp(self, block: Any) -> Mlp | Mixture:
        if not hasattr(block.mlp, "experts"):
            return super().mlp(block)
        gate = self.part(self.part(block.mlp, "MoE").gate, "TopkRouter")
        weighting = bool(gate.norm_topk_prob), float(gate.routed_scaling_factor), gate.e_score_correction_bias
        router = Router(Dense(gate.weight), gate.top_k, "sigmoid", *weighting, gate.num_group, gate.topk_group)
        if gate.top_k * gate.num_group > gate.topk_group * len(gate.weight):
            raise Unsupported("the router picks more experts than its kept groups have")
        shared = self.gated_mlp(block.mlp.shared_experts)
        return mixture_of(self, router, block.mlp.experts, shared if len(shared.up.weights[0].matrix) else None)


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
        up, down = ((self._stack(experts, name),) for name in ("gate_up_proj", "down_proj"))
        router = Router(Dense(gate.weight, gate.bias), gate.top_k)
        return Mixture(router, up, down, "silu", clamp=(float(experts.alpha), float(experts.limit)))

    def _stack(self, experts: Any, name: str) -> Dense | Mxfp4:
        bias = getattr(experts, f"{name}_bias")
        if hasattr(experts, name):
            return Dense(getattr(experts, name).mT, bias)
        return Mxfp4(getattr(experts, f"{name}_blocks"), getattr(experts, f"{name}_scales"), bias)

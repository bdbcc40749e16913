"""TeleChat2. transformers has no class for it, so its modules are known by their names and not by their types."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.inspection.reading import linears, table_of
from graphswitch.models.inspection.registry import Description, register
from graphswitch.models.parts import (
    Attention,
    CacheShape,
    Decoder,
    DynamicScaling,
    Embedding,
    Head,
    Layer,
    Mixture,
    Mlp,
    Norm,
    Rope,
    Router,
)
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Dense

ARCHITECTURES = "TeleChat2ForCausalLM", "Telechat2ForCausalLM", "TelechatForCausalLM"
_SETTINGS = """vocab_size hidden_size n_layer n_head num_key_value_heads ffn_hidden_size layer_norm_epsilon base_seqlen
training_seqlen embed_layernorm rope_theta max_position_embeddings tie_word_embeddings moe_config num_moe_experts
expert_chosen num_hidden_layers num_attention_heads"""
_EXPERT_SETTINGS = """expert_num num_experts_chosen shared_expert_num norm_topk_prob routed_scaling_factor
balance_via_topk_bias use_gating_sigmoid moe_intermediate_size"""
_OF_NO_EFFECT = """architectures auto_map model_type transformers_version dtype torch_dtype name_or_path id2label
label2id return_dict output_hidden_states output_attentions use_cache bos_token_id eos_token_id pad_token_id
unk_token_id initializer_range attention_dropout hidden_dropout flash_attn attention_softmax_in_fp32
bias_dropout_fusion n_inner masked_softmax_fusion offset_alibi pretraining_tp seq_length skip_bias_add
skip_bias_add_qkv slow_but_exact router_aux_loss_coef output_router_logits aux_loss_factor capacity_factor
topk_bias_update_rate router_dense_type"""
_KNOWN = frozenset(f"{_SETTINGS} {_EXPERT_SETTINGS} {_OF_NO_EFFECT}".split())


def settings_of(config: Any) -> dict[str, Any]:
    """With the experts' settings under MindFormers' names, at the top level."""
    given = {name: value for name, value in vars(config).items() if value is not None and not name.startswith("_")}
    settings = {"expert_num": given.get("num_moe_experts", 1), "num_experts_chosen": given.get("expert_chosen")}
    settings |= given | given.get("moe_config", {})
    for name, value in settings.items():
        if value and name not in _KNOWN and (name, value) != ("hidden_act", "silu"):
            raise Unsupported(f"the config sets {name} to {value!r}, which is not understood")
    needed = ["n_layer", "n_head", "ffn_hidden_size", "layer_norm_epsilon", "training_seqlen"]
    if settings["expert_num"] > 1:
        needed.append("num_experts_chosen")
    for name in needed:
        if not settings.get(name):
            raise Unsupported(f"the config does not give {name}")
    return {"num_key_value_heads": settings["n_head"]} | settings


@register(*ARCHITECTURES)
class TeleChat2(Description):
    summary = "Alternating keys and values, dynamic NTK; dense, or experts with a choice-only bias"
    keeps_no_cache = True

    def decoder(self) -> Decoder:
        self._settings = settings = settings_of(self.config)
        if self.model.training and (settings.get("hidden_dropout") or settings.get("attention_dropout")):
            raise Unsupported("dropout is active; call model.eval()")
        try:
            body = self.model.transformer
            table, head_dim = table_of(body.word_embeddings), settings["hidden_size"] // settings["n_head"]
            first_norm = self._norm(body.word_embeddings_layernorm) if settings.get("embed_layernorm") else None
            device = torch.device("cpu") if table.is_meta else table.device
            return Decoder(
                embedding=Embedding(table, norm=first_norm),
                layers=tuple(self._layer(block, head_dim) for block in body.h),
                final_norm=self._norm(body.ln_f),
                head=Head(linears(self.model.lm_head)),
                cache=CacheShape(len(body.h), settings["num_key_value_heads"], head_dim),
                ropes=(self._rope(body.h[0].self_attention, head_dim, device),),
                context=settings.get("max_position_embeddings"),
            )
        except AttributeError as error:
            raise Unsupported(f"this TeleChat2 has another layout: {error}") from None

    def _rope(self, attention: Any, head_dim: int, device: torch.device) -> Rope:
        """MindFormers measures the multiplier's length by `base_seqlen`, the model's own code by the trained one."""
        rotary = getattr(attention, "rotary_emb", None)
        base = float(getattr(rotary, "base", self._settings.get("rope_theta", 1e4)))
        trained = self._settings["training_seqlen"]
        base_length = self._settings.get("base_seqlen") or trained
        is_from_folder = type(self.model).__module__.startswith("graphswitch.")
        scaling = DynamicScaling(
            rule="doubling",
            base=base,
            trained=trained,
            factor=base_length / trained,
            unit=base_length if is_from_folder else trained,
        )
        return Rope(_frequencies(base, head_dim, device), stretch=scaling)

    def _layer(self, block: Any, head_dim: int) -> Layer:
        module = block.self_attention
        qkv = linears(module.query, module.key_value)
        return Layer(
            attention_norm=self._norm(block.input_layernorm),
            attention=Attention(qkv, linears(module.dense), scale=head_dim**-0.5, alternating=True),
            mlp_norm=self._norm(block.post_attention_layernorm),
            mlp=self._mixture(block.mlp) if self._settings["expert_num"] > 1 else _mlp(block.mlp),
        )

    def _mixture(self, module: Any) -> Mixture:
        settings, experts, gate = self._settings, list(map(_mlp, module.local_experts)), linears(module.router)
        if gate.adapters or any(expert.up.adapters or expert.down.adapters for expert in experts):
            raise Unsupported("adapters on experts or their router are not supported; merge them")
        top_k = settings["num_experts_chosen"]
        # The model's own code always normalises. MindFormers either normalises or scales.
        normalise = settings.get("norm_topk_prob", True) and (top_k > 1 or "expert_chosen" in settings)
        router = Router(
            weight=gate.weights[0],
            top_k=top_k,
            scoring="sigmoid" if settings.get("use_gating_sigmoid") else "softmax",
            normalise=normalise,
            scale=1.0 if normalise else float(settings.get("routed_scaling_factor", 1)),
            bias=module.topk_bias if settings.get("balance_via_topk_bias") else None,
        )
        gates = tuple(_stacked(expert.up.weights[0]) for expert in experts)
        ups = tuple(_stacked(expert.up.weights[1]) for expert in experts)
        downs = tuple(_stacked(expert.down.weights[0]) for expert in experts)
        shared = _mlp(module.shared_experts) if settings.get("shared_expert_num") else None
        return Mixture(router, up=gates + ups, down=downs, activation="silu", shared=shared, parts=2)

    def _norm(self, module: Any) -> Norm:
        if getattr(module, "bias", None) is not None or isinstance(module, torch.nn.LayerNorm):
            raise Unsupported("TeleChat2's norms must be RMS norms")
        return Norm(module.weight, getattr(module, "variance_epsilon", self._settings["layer_norm_epsilon"]))


def _mlp(module: Any) -> Mlp:
    return Mlp(linears(module.gate_proj, module.up_proj), linears(module.down_proj), "silu")


def _stacked(weight: Dense) -> Dense:
    return Dense(weight.matrix[None], None if weight.bias is None else weight.bias[None])


@cache
def _frequencies(base: float, head_dim: int, device: torch.device) -> Tensor:
    """Cached, so that the tensor's address stays the same and captured steps stay valid."""
    with outside_inference_mode():
        return (1 / base ** (torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim)).to(device)

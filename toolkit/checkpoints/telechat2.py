"""Holds a TeleChat2 checkpoint's weights, so that it loads without running its code. The model has no `forward`."""

from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from graphswitch.models.architectures.telechat2 import settings_of


class TeleChat2Config(PreTrainedConfig):
    model_type = "telechat"
    attribute_map = {"num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}  # noqa: RUF012


class TeleChat2ForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TeleChat2Config
    base_model_prefix = "transformer"
    _tied_weights_keys = {"lm_head.weight": "transformer.word_embeddings.weight"}  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["topk_bias"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        settings, hidden = settings_of(config), config.hidden_size
        self.transformer = _module(
            word_embeddings=nn.Embedding(config.vocab_size, hidden),
            word_embeddings_layernorm=_norm(hidden) if settings.get("embed_layernorm") else None,
            h=nn.ModuleList(_block(settings) for _ in range(config.n_layer)),
            ln_f=_norm(hidden),
        )
        self.lm_head = nn.Linear(hidden, config.vocab_size, bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    def get_input_embeddings(self) -> Any:
        return self.transformer.word_embeddings


def _module(**members: nn.Module | nn.Parameter | None) -> Any:
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def _norm(hidden: int) -> Any:
    return _module(weight=nn.Parameter(torch.ones(hidden)))


def _mlp(hidden: int, inner: int) -> Any:
    return _module(
        gate_proj=nn.Linear(hidden, inner, bias=False),
        up_proj=nn.Linear(hidden, inner, bias=False),
        down_proj=nn.Linear(inner, hidden),
    )


def _block(settings: dict[str, Any]) -> Any:
    hidden, experts, shared = settings["hidden_size"], settings["expert_num"], settings.get("shared_expert_num")
    kv_width = 2 * settings["num_key_value_heads"] * (hidden // settings["n_head"])
    query, key_value = nn.Linear(hidden, hidden, bias=False), nn.Linear(hidden, kv_width, bias=False)
    if experts > 1:
        inner = settings.get("moe_intermediate_size") or settings["ffn_hidden_size"]
        mlp = _module(
            router=nn.Linear(hidden, experts, bias=False),
            topk_bias=nn.Parameter(torch.zeros(experts)) if settings.get("balance_via_topk_bias") else None,
            local_experts=nn.ModuleList(_mlp(hidden, inner) for _ in range(experts)),
            shared_experts=_mlp(hidden, inner * shared) if shared else None,
        )
    else:
        mlp = _mlp(hidden, settings["ffn_hidden_size"])
    return _module(
        input_layernorm=_norm(hidden),
        self_attention=_module(query=query, key_value=key_value, dense=nn.Linear(hidden, hidden)),
        post_attention_layernorm=_norm(hidden),
        mlp=mlp,
    )

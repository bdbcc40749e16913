"""Small random models, and ways to run them."""

import inspect

import tokenizers
import torch
import transformers as hf

import graphswitch as gs

VOCAB = 97
PAD, EOS = 0, 2
SWITCHED = ["eager", "graph", "replay", "reference"]


def randomised(model, dtype, seed):
    """Norms and biases start as ones and zeros, which would hide their being ignored.

    Every norm scales by about 1. Some add the 1 themselves, and start as zeros. A delta net forgets slowly.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and not name.endswith("bias") and bool((parameter == 1).all())
        parameter.data = (
            torch.randn(parameter.shape, generator=generator) * 0.15 + is_scale - 3 * name.endswith("A_log")
        )
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "layer_scalar")):
            buffer += torch.randn(buffer.shape, generator=generator) * 0.15
    return model.to(dtype).eval()


def llama(dtype=torch.float32, seed=0, **changes):
    return model("Llama", dtype, seed, **changes)


_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_WINDOW = {"sliding_window": 6}
_LAYERS = _WINDOW | {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
_FEW_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SHARED_EXPERT = _FEW_EXPERTS | {"shared_expert_intermediate_size": 40}
_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_DELTA = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_GEMMA4 = _WINDOW | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"head_dim": 8, "global_head_dim": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4 |= {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB, "final_logit_softcapping": 4.0}
_GROUPED_EXPERTS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
_GROUPED_EXPERTS |= {"moe_intermediate_size": 24}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 10}
_LATENT |= {"num_key_value_heads": 4}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0}
SHARPENING = {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 8}
_GRANITE4 = {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 0}
_GRANITE4 |= {"shared_intermediate_size": 96, "mamba_n_heads": 4}
_LFM3 = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "conv", "full_attention"], "head_dim": 16}
ARCHITECTURES = {
    "Mistral": _WINDOW,
    "Qwen2": _LAYERS,
    "Qwen3": _LAYERS | {"head_dim": 24},
    "SmolLM3": _LAYERS | {"no_rope_layers": [1, 0]},
    "Granite": _GRANITE,
    "Phi3": _WINDOW | {"partial_rotary_factor": 0.5},
    "Gemma3": _LAYERS | {"head_dim": 24, "query_pre_attn_scalar": 40, "final_logit_softcapping": 4.0},
    "GraniteMoe": _GRANITE | _EXPERTS,
    "Mixtral": _WINDOW | _EXPERTS,
    "Qwen3Moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    "DeepseekV3": _GROUPED_EXPERTS | _LATENT | {"first_k_dense_replace": 1},
    "Gemma2": _LAYERS
    | {"head_dim": 24, "query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0}
    | {"attn_implementation": "eager"},
    "Gemma4": _GEMMA4,
    "GptOss": _LAYERS | _EXPERTS | {"head_dim": 16, "swiglu_limit": 1.5},
    "Qwen3_5": _DELTA,
    "Qwen3_5Moe": _DELTA | _SHARED_EXPERT,
    "Qwen3Next": _DELTA | _SHARED_EXPERT | {"mlp_only_layers": [1]},
    "Lfm2": _CONV | {"block_auto_adjust_ff_dim": False},
    "Lfm2Moe": _CONV | _FEW_EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "Ministral3": {"head_dim": 16, "max_position_embeddings": 512, "rope_parameters": _YARN | SHARPENING},
    "Olmo2": {},
    "Olmo3": _LAYERS,
    "GraniteMoeHybrid": _GRANITE | _GRANITE4,
    "Glm4Moe": _GROUPED_EXPERTS | {"head_dim": 24, "use_qk_norm": True},
    "Glm4MoeLite": _GROUPED_EXPERTS | _LATENT,
    "Gemma4Unified": {key: value for key, value in _GEMMA4.items() if "per_layer" not in key},
    "Lfm3": _WINDOW | _LFM3,
}
ARCHITECTURES = {name: sizes for name, sizes in ARCHITECTURES.items() if hasattr(hf, f"{name}ForCausalLM")}
RECURRENT = ["Qwen3_5", "Lfm2"]


def model(name, dtype=torch.float32, seed=0, **changes):
    kind = getattr(hf, f"{name}ForCausalLM")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    options = sizes | {"num_hidden_layers": 2, "vocab_size": VOCAB, "pad_token_id": PAD, "eos_token_id": None}
    made = randomised(
        kind(kind.config_class(**options | {"bos_token_id": 1} | ARCHITECTURES.get(name, {}) | changes)), dtype, seed
    )
    for buffer_name, buffer in made.named_buffers():
        if buffer_name.endswith("correction_bias"):
            buffer.copy_(torch.randn(buffer.shape, generator=torch.Generator().manual_seed(seed)) * 0.3 - 1)
    return made


def gpt2(dtype=torch.float32, seed=0, **changes):
    options = {"n_embd": 48, "n_layer": 2, "n_head": 4, "vocab_size": VOCAB, "pad_token_id": PAD}
    options |= {"bos_token_id": 1, "eos_token_id": None}
    return randomised(hf.GPT2LMHeadModel(hf.GPT2Config(**options | changes)), dtype, seed)


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return padded([torch.randint(3, VOCAB, (length,), generator=generator).tolist() for length in lengths])


def padded(rows, pad=PAD):
    width = max(map(len, rows))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(row)) + row for row in rows]),
        "attention_mask": torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]),
    }


def rows_of(inputs):
    return [ids[mask == 1].tolist() for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]


def generate(model, inputs, mode="eager", **options):
    """Generate in a mode, and assert that our ops ran as that mode says they should."""
    with gs.mode(mode, strict=True) as scope:
        result = model.generate(**inputs, **{"max_new_tokens": 8} | options)
    assert scope.report.accelerated == (mode != "stock")
    if mode != "stock":
        assert ("definition" in scope.report.kernels["quantised_linear" if scope.quantize else "linear"]) == (
            mode == "reference"
        )
        is_compiled = mode == "graph" and "cuda/triton" not in scope.report.kernels.get("paged_attention", ())
        assert any("inductor" in kernels for kernels in scope.report.kernels.values()) == is_compiled
    return result


def logits(model, inputs, mode="eager", **options):
    """[rows, steps, vocab]"""
    result = generate(model, inputs, mode, return_dict_in_generate=True, output_logits=True, **options)
    return torch.stack(result.logits, dim=1)


def forcing(tokens):
    """Options that make every mode follow the same tokens [rows, steps], whatever its logits say."""
    columns = iter(tokens.T)

    def force(input_ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, next(columns)[:, None], 0)

    return {"logits_processor": [force], "max_new_tokens": tokens.shape[1], "eos_token_id": None}


def as_argument(cache):
    return {"cache" if "cache" in inspect.signature(hf.LlamaModel.forward).parameters else "past_key_values": cache}


def cache_of(result):
    return result["cache" if "cache" in result else "past_key_values"]


def tokenizer():
    """A token for each printable character, with a chat template."""
    names = ["<pad>", "<s>", "</s>", *map(chr, range(32, 32 + VOCAB - 3))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: id_ for id_, name in enumerate(names)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    template = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{% endfor %}<s>"
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **specials)


def ids(*lengths, seed=0):
    return rows_of(prompts(*lengths, seed=seed))


def alone(model, prompt, params, mode="eager"):
    """A request's result on an engine of its own."""
    with gs.Engine(model, tokenizer(), mode=mode, prefix_cache=False, strict=True) as engine:
        return engine.generate([prompt], params)[0]


def saved_adapter(model, folder, seed=0, **options):
    """A random LoRA adapter for the model, which is left with it."""
    import peft

    torch.manual_seed(seed)
    settings = {"r": 8, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    peft.get_peft_model(model, peft.LoraConfig(**settings)).save_pretrained(folder)
    return str(folder)

"""Builds each causal architecture of transformers from a tiny config, and finds the way that it runs in each mode.

`python tests/census.py` rewrites docs/census.json, from which the manual's table comes.
"""

import contextlib
import dataclasses
import json
import warnings
from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import graphswitch as gs

FILE = Path(__file__).parents[1] / "docs" / "census.json"
MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB, STEPS = 200, 8
_MAX_WEIGHTS = 30_000_000

_NAMES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    64: """hidden_size n_embd d_model dim embed_dim emb_dim word_embed_proj_dim embedding_size hidden_dim lru_width
    attention_hidden_size mamba_d_ssm block_dim d_embed embedding_dim input_embedding_size output_embedding_size""",
    96: """intermediate_size n_inner ffn_dim d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner
    intermediate_size_mlp dense_intermediate_size block_ff_dim prefix_dense_intermediate_size dim_ff""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
    moe_shared_expert_intermediate_size expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank""",
    16: """head_dim d_kv d_head dim_head kv_channels v_head_dim global_head_dim linear_key_head_dim
    linear_value_head_dim hidden_size_per_layer_input swa_head_dim index_head_dim mamba_d_head mamba_head_dim
    laurel_rank""",
    8: """rotary_dim qk_rope_head_dim qk_nope_head_dim state_size mamba_d_state ssm_state_size mamba_chunk_size
    chunk_size num_experts num_local_experts n_routed_experts moe_num_experts sliding_window attention_chunk_size
    window_size attention_window_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
    num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_attention_heads
    num_encoder_attention_heads linear_num_value_heads mamba_n_heads mamba_num_heads index_n_heads""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads
    num_global_key_value_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
_SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
_ALWAYS = ("heads", "head_dim", "rotary_dim", "n_routed_experts", "per_tok")  # even where the usual config has none
_VARIANTS = (
    {},
    {"num_key_value_heads": 4, "num_kv_heads": 4},
    {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16},
    {"num_experts_per_tok": 1, "moe_topk": 1},
    {"n_shared_experts": 1},
    {"mamba_n_heads": 8, "mamba_num_heads": 8, "num_heads": 8, "mamba_d_ssm": 128},
    {"num_kv_shared_layers": 0},
    {"layer_types": ["linear_attention", "full_attention"] * 2, "mamba_n_heads": 8},
    {"layer_types": ["conv", "full_attention"] * 2},
    {"attn_layer_period": 2, "attn_layer_offset": 1},
    {"attn_layer_indices": [1], "mamba_n_heads": 8},
    {"attention_types": [[["global", "local"], 2]]},
)


def _shrunk(kind, variant):
    """The arguments of a small config. Lists with an entry for each layer keep each kind of entry."""
    usual, names = kind(), {field.name: field.default for field in dataclasses.fields(kind)}
    layers, options = getattr(usual, "num_hidden_layers", None), {}
    for name, default in names.items():
        value = vars(usual).get(name)
        if name in variant:
            options[name] = variant[name]
        elif isinstance(value, hf.PreTrainedConfig):
            options[name] = type(value)(**_shrunk(type(value), variant))
        elif name in _SIZES and ((type(value) is int and default is not None) or name.endswith(_ALWAYS)):
            options[name] = _SIZES[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCAB:
            options[name] = 1 if name.startswith(("pad", "bos", "eos")) else VOCAB - 1
        elif isinstance(value, list | tuple) and len(value) == layers and "token" not in name:
            kinds = list({repr(item): item for item in value}.values())
            options[name] = [_SIZES.get(name) or item for item in (kinds * 4)[:4]]
    return options | ({"is_decoder": True} if "is_decoder" in names else {})


def inputs():
    ids = torch.randint(5, VOCAB - 5, (3, 11), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": (torch.arange(11) >= torch.tensor([[0], [4], [1]])).long()}


def logits(model, tokens=None):
    """[steps, rows, vocab], greedy or along some tokens [steps, rows]."""
    rest = None if tokens is None else iter(tokens)

    def follow(_, scores):
        return scores if rest is None else torch.full_like(scores, -torch.inf).scatter(1, next(rest)[:, None], 0)

    options = {"max_new_tokens": STEPS, "do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True, "logits_processor": [follow], "use_cache": True}
    return torch.stack(model.generate(**inputs(), **options).logits)


def build(model_type):
    """A tiny model and its logits on stock, or None if it does not shrink or does not run."""
    model_class = getattr(hf, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type], None)
    for variant in _VARIANTS:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            config = model_class.config_class(**_shrunk(model_class.config_class, variant))
            with torch.device("meta"):
                assert model_class(config).num_parameters() < _MAX_WEIGHTS
            torch.manual_seed(0)
            model = model_class(config).eval()
            for weight in model.parameters():  # large enough that positions and masks matter, and none is left at 0
                noise = torch.randn(weight.shape) * 0.1
                weight.data = noise if weight.ndim > 1 else weight.data.nan_to_num(0, 0, 0).clamp(-5, 5) + noise
            expected = logits(model)
            assert not expected.isnan().any() and torch.equal(logits(model), expected)
            return model, expected
    return None


def error(actual, expected):
    ordinary = expected.abs() < 1e30
    return float((actual - expected)[ordinary].norm() / expected[ordinary].norm())


def survey(model_type):
    """The way that it runs in each mode, its error from stock's logits there, and why it is not traced."""
    if (built := build(model_type)) is None:
        return None
    (model, expected), found = built, {"class": MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type], "errors": {}}
    for mode in ("eager", "replay"):
        with warnings.catch_warnings(action="ignore"), gs.mode(mode) as scope:
            found["errors"][mode] = error(logits(model, expected.argmax(2)), expected)
        report = scope.report
        is_ours = any(kernel.startswith("cpu/") for kernels in report.kernels.values() for kernel in kernels)
        found[mode] = next(iter(report.ways)) if is_ours and not report.fallbacks else "stock"
        found["reasons"] = [*report.fallbacks, *(reason for reason in report.reasons if "not traced" in reason)]
        found["left"] = [op for op, kernels in report.kernels.items() if "torch" in kernels]
    found["engine"] = _in_the_engine(model, found)
    return found


def _in_the_engine(model, found):
    prompts = [ids[mask == 1].tolist() for ids, mask in zip(*inputs().values(), strict=True)]
    try:
        engine = gs.Engine(model, mode="eager", max_prefill_tokens=7, block_size=4)
    except ValueError as refusal:
        found["refusal"] = str(refusal)
        return False
    with engine, torch.no_grad():
        params = gs.SamplingParams(max_new_tokens=STEPS, ignore_eos=True, logprobs=True)
        for prompt, result in zip(prompts, engine.generate(prompts, params), strict=True):
            ids = torch.tensor([prompt + result.token_ids[:-1]])
            scores = model(ids, position_ids=torch.arange(ids.shape[1])[None]).logits[0, -STEPS:].log_softmax(1)
            lost = (scores.amax(1) - torch.tensor(result.logprobs)).abs()
            found["errors"]["engine"] = max(found["errors"].get("engine", 0), float(lost.max()))
    return True


def summary(surveys):
    return {each["class"]: [each["eager"], each["replay"], each["engine"]] for each in surveys if each}


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    rows = [f"  {json.dumps(name)}: {json.dumps(ways)}" for name, ways in summary(map(survey, MODEL_TYPES)).items()]
    FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n")

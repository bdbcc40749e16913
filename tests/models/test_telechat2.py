"""TeleChat2 against a plain model written from the formulas."""

import json
import math

import pytest
import tiny
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.cli import app

DENSE = {"architectures": ["Telechat2ForCausalLM"], "model_type": "telechat", "vocab_size": tiny.VOCAB, "logn": False}
DENSE |= {"hidden_size": 48, "n_layer": 2, "n_head": 6, "num_key_value_heads": 3, "ffn_hidden_size": 40}
DENSE |= {"layer_norm_epsilon": 0.01, "training_seqlen": 12, "base_seqlen": 8, "embed_layernorm": True}
MINDFORMERS = {"expert_num": 4, "num_experts_chosen": 2, "shared_expert_num": 1, "balance_via_topk_bias": True}
CONFIGS = {
    "dense": DENSE,
    "one length": DENSE | {"base_seqlen": None, "embed_layernorm": False},
    "experts": DENSE | {"num_moe_experts": 4, "expert_chosen": 2},
    "shared and biased": DENSE | {"moe_config": MINDFORMERS},
}


def weights_of(config):
    moe = config.get("moe_config", {"expert_num": config.get("num_moe_experts", 0)})
    mlps = [f"mlp.local_experts.{i}" for i in range(moe["expert_num"])] + ["mlp.shared_experts"] * (
        "moe_config" in config
    )
    layer = {"input_layernorm.weight": [48], "post_attention_layernorm.weight": [48], "self_attention.dense.bias": [48]}
    layer |= {f"self_attention.{name}.weight": [48, 48] for name in ("query", "key_value", "dense")}
    layer |= {"mlp.router.weight": [4, 48]} if mlps else {}
    layer |= {"mlp.topk_bias": [4]} if "moe_config" in config else {}
    for mlp in mlps or ["mlp"]:
        layer |= {f"{mlp}.gate_proj.weight": [40, 48], f"{mlp}.up_proj.weight": [40, 48]}
        layer |= {f"{mlp}.down_proj.weight": [48, 40], f"{mlp}.down_proj.bias": [48]}
    shapes = {f"transformer.h.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {
        "transformer.word_embeddings.weight": [97, 48],
        "transformer.ln_f.weight": [48],
        "lm_head.weight": [97, 48],
    }
    shapes |= {"transformer.word_embeddings_layernorm.weight": [48]} if config["embed_layernorm"] else {}
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) * 0.2 + (len(shape) == 1 and name.endswith("weight"))
        for name, shape in shapes.items()
    }


def plain_logits(config, weights, tokens, prompt_len, unit=None):
    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        return functional.rms_norm(x, [48], weights[f"{name}.weight"], 0.01)

    def mlp(x, name):
        return linear(
            functional.silu(linear(x, f"{name}.gate_proj")) * linear(x, f"{name}.up_proj"), f"{name}.down_proj"
        )

    def rotated(x, position):
        length, base = max(prompt_len, position + 1, 12), config["base_seqlen"] or 12
        alpha = max(2 ** math.ceil(math.log2(length / base) + 1) - 1, 1)
        angles = position / (1e4 * alpha ** (8 / 6)) ** (torch.arange(0, 8, 2) / 8)
        turned = torch.complex(x[:, :4], x[:, 4:]) * torch.polar(torch.ones(4), angles)
        return torch.cat([turned.real, turned.imag], 1) * (1 + 0.1 * math.log(length / (unit or base)))

    def mixture(x, name):
        probabilities = linear(x, f"{name}.router").softmax(0)
        chosen = (probabilities + weights.get(f"{name}.topk_bias", 0)).topk(2).indices.tolist()
        total = (
            sum(probabilities[i] * mlp(x, f"{name}.local_experts.{i}") for i in chosen) / probabilities[chosen].sum()
        )
        return total + mlp(x, f"{name}.shared_experts") if "moe_config" in config else total

    x = weights["transformer.word_embeddings.weight"][tokens]
    x = norm(x, "transformer.word_embeddings_layernorm") if config["embed_layernorm"] else x
    for layer in ("transformer.h.0", "transformer.h.1"):
        h = norm(x, f"{layer}.input_layernorm")
        k, v = linear(h, f"{layer}.self_attention.key_value").view(-1, 3, 2, 8).unbind(2)
        q = linear(h, f"{layer}.self_attention.query").view(-1, 6, 8)
        q, k = (torch.stack([rotated(heads, position) for position, heads in enumerate(part)]) for part in (q, k))
        h = functional.scaled_dot_product_attention(
            *(t.transpose(0, 1) for t in (q, k, v)), is_causal=True, enable_gqa=True
        )
        x = x + linear(h.transpose(0, 1).flatten(1), f"{layer}.self_attention.dense")
        feed = mixture if f"{layer}.mlp.router.weight" in weights else mlp
        x = x + torch.stack([feed(row, f"{layer}.mlp") for row in norm(x, f"{layer}.post_attention_layernorm")])
    return linear(norm(x, "transformer.ln_f"), "lm_head")[prompt_len - 1 :]


def saved(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *((kind, "replay") for kind in CONFIGS),
        ("shared and biased", "reference"),
        pytest.param("shared and biased", "graph", marks=pytest.mark.long),
    ],
)
def test_a_checkpoint_folder(kind, mode, tmp_path):
    config, rows = CONFIGS[kind], tiny.ids(5, 20, 40)
    with gs.Engine(saved(tmp_path, config, weights := weights_of(config)), mode=mode, strict=True) as engine:
        results = engine.generate(rows, gs.SamplingParams(16, logprobs=True))
    for row, result in zip(rows, results, strict=True):
        best = plain_logits(config, weights, row + result.token_ids[:-1], len(row)).log_softmax(1).max(1)
        assert result.token_ids == best.indices.tolist()
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=5e-5)


class Telechat2ForCausalLM(hf.PreTrainedModel, hf.GenerationMixin):
    """As a checkpoint's own code would load it, with the arithmetic left out."""

    def __init__(self, config, weights):
        super().__init__(hf.PreTrainedConfig(**config))
        self.config.num_hidden_layers = 2
        for name, weight in weights.items():
            *path, last = name.split(".")
            module = self
            for part in path:
                if not hasattr(module, part):
                    is_matrix = part == path[-1] and weights[".".join([*path, "weight"])].ndim == 2
                    leaf = nn.Embedding(1, 1) if part == "word_embeddings" else nn.Linear(1, 1, bias=False)
                    module.add_module(part, leaf if is_matrix else nn.ModuleList())
                module = getattr(module, part)
            setattr(module, last, nn.Parameter(weight))

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None):
        raise NotImplementedError


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_a_loaded_model_measures_the_multiplier_by_its_trained_length(kind):
    config, (row,) = CONFIGS[kind], tiny.ids(10)
    model = Telechat2ForCausalLM(config, weights := weights_of(config)).eval()
    logits = tiny.logits(model, tiny.padded([row]), max_new_tokens=12)[0]
    expected = plain_logits(config, weights, row + logits.argmax(1)[:-1].tolist(), 10, unit=12)
    torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DENSE | {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
        (DENSE | {"n_layer": 3}, "it lacks 10 weights"),
        (DENSE | {"embed_layernorm": False}, "no place for 1 weights"),
        (DENSE | {"training_seqlen": None}, "does not give training_seqlen"),
    ],
)
def test_nothing_is_guessed(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        gs.Engine(saved(tmp_path, config, weights_of(DENSE)))


def test_the_commands_take_a_folder(tmp_path):
    tiny.tokenizer().save_pretrained(saved(tmp_path, DENSE, weights_of(DENSE)))
    options = ["--model", str(tmp_path), "--max-new-tokens", "4", "--mode", "replay"]
    answer = CliRunner().invoke(app, ["generate", "hello", "--raw", *options])
    assert answer.stdout == gs.Engine(tmp_path).generate("hello", gs.SamplingParams(4))[0].text + "\n"
    assert "context" not in answer.stderr
    on_stock = CliRunner().invoke(app, ["generate", "hello", "--raw", *options[:-1], "stock"])
    assert on_stock.stdout == answer.stdout
    assert "identical bits" in CliRunner().invoke(app, ["verify", *options]).stdout


def test_alpha_and_the_multiplier_at_the_stated_lengths():
    lengths, inv_freq = torch.tensor([8192, 8193, 16384, 16385, 32768]), torch.tensor([1, 1e-2])
    with gs.mode("eager"):
        angles = gs.ops.stretched_rope_angles(
            torch.ones(5, dtype=torch.int64), torch.arange(6), lengths, inv_freq, "doubling", 1e4, 8192, 1.0, 8192
        )
    assert (0.01 / torch.atan2(angles[:, 1, 1], angles[:, 0, 1])).tolist() == pytest.approx([1, 3, 3, 7, 7])
    assert angles[2, :, 0].norm().item() == pytest.approx(1.0693, abs=1e-4)

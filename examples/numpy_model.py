"""A Llama written in NumPy, driven by the engine on its own paged cache. Its tokens equal the torch model's.

Usage: python numpy_model.py [a Llama's folder or Hugging Face name]
"""

import sys
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import graphswitch as gs


class NumpyLlama(gs.models.ForeignModel):
    from_dlpack = staticmethod(np.from_dlpack)
    weights_version = 0  # raise it when the weights change, so that the engine drops its cached prefixes

    def __init__(self, weights: dict[str, Any], config: dict[str, Any]) -> None:
        self.weights = weights
        self.eps = config["rms_norm_eps"]
        self.layers = config["num_hidden_layers"]
        self.vocab_size = config["vocab_size"]
        self.kv_heads = config["num_key_value_heads"]
        self.head_dim = config["head_dim"]
        exponents = np.arange(0, self.head_dim, 2, dtype=np.float32) / self.head_dim
        self.inv_freq: Any = config["rope_parameters"]["rope_theta"] ** -exponents

    def forward(self, step: Any, cache: list[tuple[Any, ...]]) -> Any:
        x = self.weights["model.embed_tokens.weight"][step.token_ids]
        angles = gs.ops.rope_angles(step.positions, self.inv_freq)
        mask = step.mask()
        for index, (keys, values) in enumerate(cache):
            layer = f"model.layers.{index}"
            h = self.norm(x, f"{layer}.input_layernorm")
            qkv: Any = np.concatenate([self.linear(h, f"{layer}.self_attn.{part}_proj") for part in "qkv"], axis=1)
            q = gs.ops.rope_cache_write(qkv, step.slot_mapping, keys, values, angles)  # ops take NumPy's arrays too
            x = x + self.linear(attend(q, keys, values, step, mask), f"{layer}.self_attn.o_proj")
            h = self.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self.linear(h, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
            x = x + self.linear(silu(gate) * up, f"{layer}.mlp.down_proj")
        last_tokens = x[step.query_starts[1:] - 1]
        return self.linear(self.norm(last_tokens, "model.norm"), "lm_head")

    def linear(self, x: Any, name: str) -> Any:
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x: Any, name: str) -> Any:
        return x / np.sqrt((x * x).mean(1, keepdims=True) + self.eps) * self.weights[f"{name}.weight"]


def silu(x: Any) -> Any:
    """x * sigmoid(x), written with tanh, which cannot overflow."""
    return x * (1 + np.tanh(x / 2)) / 2


def attend(q: Any, keys: Any, values: Any, step: Any, mask: Any) -> Any:
    """Row by row, over the keys and values that its block table names, under the dense mask."""
    _, kv_heads, block_size, head_dim = values.shape
    outputs = []
    for row, length in enumerate(step.seq_lens):
        tokens = slice(step.query_starts[row], step.query_starts[row + 1])
        positions = np.arange(length)
        block, offset = step.block_tables[row, positions // block_size], positions % block_size
        queries = q[tokens].reshape(step.query_lens[row], kv_heads, -1, head_dim)
        scores = np.einsum("thgd,shd->hgts", queries, keys[block, :, :, offset]) * head_dim**-0.5
        scores = np.where(mask[tokens, :length], scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hgts,shd->thgd", weights / weights.sum(-1, keepdims=True), values[block, :, offset])
        outputs.append(mixed.reshape(len(queries), -1))
    return np.concatenate(outputs)


def ported(model: Any) -> NumpyLlama:
    return NumpyLlama({name: weight.numpy() for name, weight in model.state_dict().items()}, model.config.to_dict())


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = ["The capital of France is", "def add(a, b):"]
    params = gs.SamplingParams(max_new_tokens=16, ignore_eos=True)
    results = gs.Engine(ported(model), name).generate(prompts, params)
    print(*(result.text for result in results), sep="\n")
    print("equal to the torch model's:", results == gs.Engine(model).generate(prompts, params))

"""A gpt-oss checkpoint in MXFP4, against what transformers makes of it."""

import json

import pytest
import tiny
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import graphswitch as gs
from graphswitch.ops.runtime.trees import tensors_in


@pytest.fixture
def saved(tmp_path):
    """The folder, and the same model with its experts widened."""
    model, generator = tiny.model("GptOss"), torch.Generator().manual_seed(0)
    model.save_pretrained(tmp_path)
    stored = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            count, inputs, outputs = stored.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path, model


@pytest.mark.parametrize("mode", ["eager", "replay", pytest.param("graph", marks=pytest.mark.long)])
def test_the_experts_stay_in_4_bits_and_give_the_widened_model_s_logits(saved, mode):
    (folder, model), rows = saved, tiny.ids(30, 5)
    with gs.Engine(folder, mode=mode, strict=True) as engine:
        results = engine.generate(rows, gs.SamplingParams(6, logprobs=True))
        mixture = engine._open().read().target.decoder.layers[0].mlp
    assert "mxfp4_routed_linear" in engine.report.kernels
    assert sum(tensor.nbytes for tensor in tensors_in(mixture.up[0][:2])) * 8 == 5 * 192 * 64 * 4.25
    for row, result in zip(rows, results, strict=True):
        logprobs = tiny.logits(model, tiny.padded([row]), "stock", max_new_tokens=6)[0].log_softmax(1)
        assert logprobs.argmax(1).tolist() == result.token_ids
        torch.testing.assert_close(torch.tensor(result.logprobs), logprobs.amax(1), atol=5e-5, rtol=0)


def test_quantize_rounds_the_rest_and_leaves_the_experts(saved):
    with gs.Engine(saved[0], quantize="int8", strict=True) as engine:
        engine.generate(tiny.ids(5), gs.SamplingParams(2))
    assert {"mxfp4_routed_linear", "quantised_linear"} <= engine.report.kernels.keys()

"""A gpt-oss checkpoint in MXFP4, against what transformers makes of it."""

import pytest
import tiny
import torch
from quantised_files import save_mxfp4

import graphswitch as gs
from graphswitch.ops.runtime.trees import tensors_in


@pytest.fixture
def saved(tmp_path):
    """The folder, and the same model with its experts widened."""
    return tmp_path, save_mxfp4(tiny.model("GptOss"), tmp_path)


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

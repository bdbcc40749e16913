"""`quantize="lossless"`: packed weights give the very bits of the matrices."""

import pytest
import tiny
import torch

import graphswitch as gs
from graphswitch.eager import cpu
from graphswitch.ops import Dense, Packed
from graphswitch.ops.lossless import pack, packed_linear


@pytest.fixture(params=cpu.INSTRUCTION_SETS)
def isa(request, monkeypatch):
    monkeypatch.setenv(cpu.ISA_VARIABLE, request.param)
    return request.param


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def without_its_matrix(weight):
    """So that only the packed copy can give the right answer."""
    return Packed(torch.zeros_like(weight.matrix), weight.bias, *pack(weight.matrix))


def test_the_kernel_matches_its_definition(isa, share):
    gs.testing.check_op(packed_linear, f"cpu/{isa}", examples=share(100), compiled=False)


@pytest.mark.parametrize("threads", [1, 3])
def test_one_token_gets_linears_bits_from_the_packed_copy_alone(isa, threads):
    for inputs in (32, 576, 1056, 2560):
        weights = [
            Dense(random(rows, inputs, seed=rows), random(rows) if rows % 2 else None) for rows in (203, 64, 130)
        ]
        for matrix, _ in weights[::2]:  # at the edges of tiles and steps, and several in one step
            for place, value in {(0, 0): 0, (7, 0): 3e4, (8, 15): -1e-30, (9, 16): -0.0, (-1, -1): 900}.items():
                matrix[place] = value
        x = random(inputs, 2)[:, :1].T
        with gs.mode(strict=True) as scope, cpu.forced_threads(threads):
            for float32 in (True, False):
                result = packed_linear(x, list(map(without_its_matrix, weights)), float32)
                assert torch.equal(result, gs.ops.linear(x, weights, float32))
        assert set(scope.report.kernels["packed_linear"]) == {f"cpu/{isa}"}


def test_every_bfloat16_value_survives(isa):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    matrix = torch.ones(len(values), 544, dtype=torch.bfloat16)
    matrix[:, 37] = values
    x = (torch.arange(544) == 37).bfloat16()[None]
    with gs.mode(strict=True):
        result, expected = packed_linear(x, [without_its_matrix(Dense(matrix))]), gs.ops.linear(x, [Dense(matrix)])
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_a_matrix_that_would_not_gain_or_would_be_summed_in_another_order_is_not_packed():
    matrix = random(64, 64)
    assert pack(matrix) is not None
    assert [pack(other) for other in (matrix.relu(), matrix.T, matrix[:, :40], matrix.half())] == [None] * 4


def logits(model, mode, **options):
    with gs.mode(mode, strict=True, prefix_cache=False, **options) as scope:
        output = model.generate(**tiny.prompts(9), max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits), scope.report


@pytest.fixture
def model():
    return tiny.llama(torch.bfloat16)


@pytest.mark.parametrize("mode", ["eager", "replay", pytest.param("graph", marks=pytest.mark.long)])
def test_a_model_gives_the_same_logits_also_after_a_weight_is_written(model, mode):
    for _ in range(2):
        result, report = logits(model, mode, quantize="lossless")
        assert torch.equal(result, logits(model, mode)[0])
        assert "packed_linear" in report.kernels and "linear" not in report.kernels
        model.model.layers[0].mlp.down_proj.weight.data.neg_()


def test_a_model_with_nothing_to_pack_runs_as_it_would_without_the_option(undescribed):
    for model in (tiny.llama(torch.float32), tiny.model("Gemma2", torch.bfloat16)):
        result, report = logits(model, "eager", quantize="lossless")
        assert torch.equal(result, logits(model, "eager")[0])
        assert not {"packed_linear", "quantised_linear"} & set(report.kernels)


def test_an_engine_gives_the_same_answer_from_its_snapshot(model):
    prompt, params = [5, 6, 7], gs.SamplingParams(8, logprobs=1)
    with gs.Engine(model) as plain, gs.Engine(model, quantize="lossless") as engine:
        (expected,) = plain.generate([prompt], params)
        model.lm_head.weight.data.zero_()
        (result,) = engine.generate([prompt], params)
        assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
        assert "packed_linear" in engine.report.kernels

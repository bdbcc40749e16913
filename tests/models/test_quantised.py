import gc
import weakref

import pytest
import tiny
import torch
from sweeps import mostly_long

import graphswitch as gs
from graphswitch.eager.cpu import INSTRUCTION_SETS, forced_threads
from graphswitch.models import read_model
from graphswitch.models.quantised.quantising import quantised

KINDS = {"llama": tiny.llama, "gpt2": tiny.gpt2} | {
    name: lambda dtype, name=name: tiny.model(name, dtype)
    for name in ("GraniteMoe", "DeepseekV3", "Lfm2Moe", "Gemma4", "GptOss")
}
each_width = pytest.mark.parametrize("quantize", ["int8", "int4"])


def logits(model, mode="eager", **options):
    forced = tiny.forcing(tiny.prompts(6, 6, seed=1)["input_ids"])
    with gs.mode(mode, strict=True, **options) as scope:
        result = model.generate(**tiny.prompts(20, 3), **forced, return_dict_in_generate=True, output_logits=True)
    assert ("quantised_linear" in scope.report.kernels) == ("quantize" in options)
    return torch.stack(result.logits)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_scales_beat_rounding_to_the_largest_weight(bits):
    matrix = torch.randn(50, 90, generator=torch.Generator().manual_seed(0))
    matrix[7] = 0
    codes, scales, *_ = gs.ops.quantise(gs.ops.Dense(matrix), bits)
    restored = gs.ops.quantised_embedding(torch.arange(50), codes, scales, 90)
    groups = torch.nn.functional.pad(matrix, (0, 6)).view(50, 3, 32)
    step = groups.abs().amax(2, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
    assert (restored - matrix).norm() < 0.95 * ((groups / step).round() * step - groups).norm()
    assert (codes.nbytes + scales.nbytes) * 8 == 64 * 96 * (bits + 0.5)
    with pytest.raises(ValueError, match="inf, nan or too large"):
        gs.ops.quantise(gs.ops.Dense(matrix / 0), bits)


@pytest.mark.parametrize("name", KINDS)
def test_logits_stay_near_the_model_s_and_nearer_with_more_bits(name):
    model = KINDS[name](torch.float32)
    truth = logits(model)
    fine, coarse = ((logits(model, quantize=kind) - truth).norm(dim=2).median() for kind in ("int8", "int4"))
    assert 0 < 4 * fine < coarse < 0.5 * truth.norm(dim=2).median()


@pytest.mark.parametrize("name", ["Qwen3_5", "Qwen3Next"])
def test_a_delta_net_in_8_bits_is_as_near_as_its_weights_rounding_lets_it_be(name):
    """With heads this small, its norm magnifies any error. So it is judged by noise of the same size."""
    model = tiny.model(name)
    truth, ours = logits(model), logits(model, quantize="int8")
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        weight.data += torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)) * 0.01 * weight.std()
    assert 0 < (ours - truth).norm(dim=2).median() < (logits(model) - truth).norm(dim=2).median()


WAYS = [(name, mode) for name in ("llama", "GraniteMoe") for mode in tiny.SWITCHED]


@pytest.mark.parametrize(("name", "mode"), mostly_long(WAYS, *(way for way in WAYS if way != ("GraniteMoe", "graph"))))
def test_every_mode_runs_it(name, mode):
    model = KINDS[name](torch.float32)
    ours, eager, truth = logits(model, mode, quantize="int4"), logits(model, quantize="int4"), logits(model)
    assert torch.equal(ours, eager) or mode in ("graph", "reference")
    assert (ours - eager).norm() < 0.1 * (eager - truth).norm()


@each_width
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("name", ["llama", "GraniteMoe"])
def test_bits_do_not_depend_on_batch_chunks_drafts_or_threads(name, isa, quantize, monkeypatch):
    monkeypatch.setenv("GRAPHSWITCH_CPU_ISA", isa)
    model, rows, params = KINDS[name](torch.bfloat16), tiny.ids(70, 1, 9), gs.SamplingParams(8, logprobs=True)
    expected = gs.Engine(model, quantize=quantize, max_batch_size=1).generate(rows, params)
    engine = gs.Engine(model, quantize=quantize, mode="replay", max_prefill_tokens=13, speculate="ngram", strict=True)
    with forced_threads(3):
        assert engine.generate(rows, params) == expected
    assert list(engine.report.kernels["quantised_linear"]) == [f"cpu/{isa}"]


def test_the_decorator_s_copy_is_made_once_follows_optimizer_steps_and_dies_with_the_model():
    model = tiny.llama(tie_word_embeddings=True)
    weights = [weight.detach().clone() for weight in model.parameters()]
    run = gs.inference(quantize="int8", strict=True)(torch.no_grad()(lambda m: m(**tiny.prompts(4)).logits))
    first, decoder = run(model), quantised(read_model(model), "int8")
    assert all(map(torch.equal, weights, model.parameters()))
    assert decoder.embedding.table.codes is decoder.head.linear.weights[0].codes
    assert quantised(read_model(model), "int8").head.linear.weights[0].codes is decoder.embedding.table.codes
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.neg_()
    assert not torch.allclose(run(model), first, atol=0.1)
    codes = weakref.ref(decoder.embedding.table.codes)
    del model, decoder
    gc.collect()
    assert codes() is None


def test_an_engine_keeps_a_snapshot_and_not_the_model():
    engine, params = gs.Engine(model := tiny.llama(), quantize="int4"), gs.SamplingParams(6, logprobs=True)
    before, weight = engine.generate([5, 6], params), weakref.ref(model.lm_head.weight)
    model.model.norm.weight.data.neg_()
    del model
    gc.collect()
    assert (engine.generate([5, 6], params), weight()) == (before, None)


def test_an_unknown_kind_is_refused_and_verify_does_not_judge_a_lossy_run(model):
    for make in (gs.mode, gs.inference, gs.enable, lambda **options: gs.Engine(model, **options)):
        with pytest.raises(ValueError, match="quantize must be 'int8', 'int4', 'lossless' or None"):
            make(quantize="int3")
    with pytest.raises(ValueError, match="verify --ops"):
        gs.verify(gs.inference(quantize="int8")(lambda: model.generate(**tiny.prompts(3), max_new_tokens=2)))

import pytest
import tiny
import torch
from sweeps import graph_is_long

import graphswitch as gs
from graphswitch.core.kv.kv_cache import block_bytes
from graphswitch.eager.cpu import INSTRUCTION_SETS, forced_threads
from graphswitch.models import read_model
from graphswitch.models.quantised.quantising import with_cache
from graphswitch.models.spec import spec_of


def run(model, mode="eager", **options):
    forced = tiny.forcing(tiny.prompts(6, 6, seed=1)["input_ids"])
    with gs.mode(mode, strict=True, **options) as scope:
        result = model.generate(**tiny.prompts(40, 3), **forced, return_dict_in_generate=True, output_logits=True)
    assert ("quantised_cache_write" in scope.report.kernels) == ("quantize_cache" in options)
    assert ("rope_cache_write" in scope.report.kernels) != ("quantize_cache" in options)
    return torch.stack(result.logits), tiny.cache_of(result)


def distance(a, b):
    return float((a - b).norm() / b.norm())


@pytest.mark.parametrize("name", ["gpt2", "Qwen3", "Mistral", "Gemma2", "Gemma4", "GptOss"])
def test_logits_and_the_caller_s_cache_stay_near_the_model_s(name):
    model = tiny.gpt2() if name == "gpt2" else tiny.model(name)
    (truth, plain), (logits, cache) = run(model), run(model, quantize_cache="int8")
    assert 0 < distance(logits, truth) < 0.05
    for part in ("keys", "values"):
        assert 0 < distance(getattr(cache.layers[0], part), getattr(plain.layers[0], part)) < 0.01


@graph_is_long
def test_every_mode_runs_it(model, mode):
    ours, eager = (run(model, each, quantize_cache="int8")[0] for each in (mode, "eager"))
    assert torch.equal(ours, eager) or mode in ("graph", "reference")
    assert distance(ours, eager) < 0.2 * distance(eager, run(model)[0])


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_bits_do_not_depend_on_batch_chunks_blocks_prefixes_preemption_drafts_or_threads(isa, monkeypatch):
    monkeypatch.setenv("GRAPHSWITCH_CPU_ISA", isa)
    model, params = tiny.llama(torch.bfloat16), gs.SamplingParams(30, logprobs=True, ignore_eos=True)
    rows, lossy = tiny.ids(140, 1, 9) * 2, {"quantize": "int8", "quantize_cache": "int8", "strict": True}
    expected = gs.Engine(model, max_batch_size=1, prefix_cache=False, **lossy).generate(rows, params)
    limits = {"max_prefill_tokens": 13, "block_size": 5, "num_blocks": 40}
    engine = gs.Engine(model, mode="replay", speculate="ngram", **limits, **lossy)
    with forced_threads(3):
        assert engine.generate(rows, params) == expected
    assert engine.stats.preemptions and engine.stats.reused_tokens
    for name in ("quantised_cache_write", "paged_attention"):
        assert list(engine.report.kernels[name]) == [f"cpu/{isa}"]


@pytest.mark.parametrize("first", [None, "int8"])
@torch.no_grad()
def test_a_caller_s_cache_carries_on_in_a_scope_with_the_other_kind(model, first):
    ids = tiny.prompts(12)["input_ids"]
    with gs.mode(strict=True, quantize_cache=first):
        cache = tiny.cache_of(model(ids[:, :9], use_cache=True))
    with gs.mode(strict=True, quantize_cache=None if first else "int8") as scope:
        logits = model(ids[:, 9:], past_key_values=cache).logits
    assert scope.report.accelerated == 1
    assert 0 < distance(logits, model(ids).logits[:, 9:]) < 0.05


def test_a_block_takes_a_byte_an_element_and_four_a_head():
    model = tiny.llama(torch.bfloat16, head_dim=64)
    plain, small = (block_bytes(spec_of(with_cache(read_model(model), kind)), 32) for kind in (None, "int8"))
    assert small / plain == (64 + 4) / (2 * 64)


def test_a_key_that_is_not_finite_spoils_the_result_and_is_not_rounded_away():
    cache = torch.zeros(1, 1, 8, 4, dtype=torch.int8), torch.zeros(1, 1, 4, 8, dtype=torch.int8), torch.ones(1, 1, 2, 4)
    ones, zero, one = torch.ones(1, 1, 8), torch.tensor([0]), torch.tensor([1])
    for bad in (torch.nan, torch.inf):
        with gs.mode("eager", strict=True):
            gs.ops.quantised_cache_write(ones.index_fill(2, one, bad), ones, zero, *cache)
            out = gs.ops.paged_attention(ones, *cache[:2], zero[None], torch.arange(2), one, 1.0, cache_scales=cache[2])
        assert out.isnan().all()


def test_an_unknown_kind_and_a_latent_cache_are_refused(model):
    for make in (gs.mode, gs.inference, gs.enable, lambda **options: gs.Engine(model, **options)):
        with pytest.raises(ValueError, match="quantize_cache must be 'int8' or None"):
            make(quantize_cache="int4")
    with pytest.raises(ValueError, match="cannot be applied to a latent cache"):
        gs.Engine(tiny.model("DeepseekV3"), quantize_cache="int8")

"""A model that is split over ranks, against the same model on one."""

import multimodal
import pytest
import tiny
import torch
from engine.parallel.launching import engine, on_ranks, saved, telechat

import graphswitch as gs
from graphswitch.engine.loader import ModelLoader
from graphswitch.models.sharding import Place
from graphswitch.ops.runtime.scope import Quantisation

BIASED = {"attention_bias": True, "mlp_bias": True, "vocab_size": 127, "hidden_size": 48, "num_attention_heads": 6}
ALIGNED = {"hidden_size": 128, "intermediate_size": 128}  # every cut falls between groups of 32
WHOLE = ["Gemma4", "GptOss", "Qwen3_5", "Qwen3_5Moe", "Qwen3Next", "Lfm2", "Lfm2Moe"]  # which cannot be split yet
WHOLE += [name for name in ("Gemma4Unified", "Olmo2", "Olmo3", "Lfm3") if name in tiny.ARCHITECTURES]
MODELS = {name: lambda name=name: tiny.model(name) for name in tiny.ARCHITECTURES if name not in WHOLE} | {
    "1 KV head": lambda: tiny.llama(num_key_value_heads=1, **BIASED),
    "3 KV heads": lambda: tiny.llama(num_key_value_heads=3, **BIASED),
    "tied": lambda: tiny.llama(tie_word_embeddings=True),
    "GPT-2": tiny.gpt2,
    "TeleChat2": telechat,
    "TeleChat2 with experts": lambda: telechat(experts=True),
    "DeepseekV3 without q_lora": lambda: tiny.model("DeepseekV3", q_lora_rank=None),
    "aligned": lambda: tiny.llama(**ALIGNED),
    "aligned experts": lambda: tiny.model("Mixtral", **ALIGNED),
}
PLAIN = [name for name in MODELS if not name.startswith("aligned")]
CASES = {
    2: [(name, mode, None) for name in PLAIN for mode in ("eager", "replay", "reference")]
    + [("3 KV heads", "graph", None), ("aligned", "replay", "int8"), ("aligned experts", "replay", "int4")]
    + [("GPT-2", "replay", "int8"), ("DeepseekV3", "replay", "int8"), ("tied", "replay", "int8")],
    4: [(name, "replay", None) for name in ("1 KV head", "3 KV heads", "Phi3", "TeleChat2", "DeepseekV3")],
}
PROMPTS, PARAMS = tiny.ids(13, 2, 7), gs.SamplingParams(6, logprobs=200, hidden_states=True)


def logprobs(results):
    """[prompts, steps, vocab]"""
    return torch.tensor([[[step[id_] for id_ in sorted(step)] for step in each.top_logprobs] for each in results])


def run_cases(folders, degree):
    found = {}
    for name, mode, quantize in CASES[degree]:
        with engine(folders[name], mode=mode, quantize=quantize, tensor_parallel=degree) as split:
            results = split.generate(PROMPTS, PARAMS) if split.rank == 0 else None
        found[name, mode, quantize] = results, split.report.kernels, split.report.captures
    return found


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """In several files, with each expert's weights apart where transformers saves them so."""
    return {name: saved(make(), tmp_path_factory.mktemp("m"), max_shard_size="90KB") for name, make in MODELS.items()}


@pytest.fixture(scope="module")
def found(folders):
    return {degree: on_ranks(degree, run_cases, folders, degree) for degree in CASES}


def alone(folder, **options):
    with engine(folder, **options) as whole:
        return whole.generate(PROMPTS, PARAMS)


@pytest.mark.parametrize(
    ("degree", "name", "mode"), [(degree, *case[:2]) for degree in CASES for case in CASES[degree] if not case[2]]
)
def test_ranks_match_one_rank(found, folders, degree, name, mode):
    results, expected = found[degree][0][name, mode, None][0], alone(folders[name])
    assert [(r.token_ids, r.text) for r in results] == [(r.token_ids, r.text) for r in expected]
    torch.testing.assert_close(logprobs(results), logprobs(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(results[0].hidden_states, expected[0].hidden_states, atol=1e-4, rtol=0)
    for _, kernels, captures in (rank[name, mode, None] for rank in found[degree]):
        kernel = "definition" if mode == "reference" else "cpu/gloo"
        steps = kernels["join_over_ranks"][kernel]
        assert steps == kernels["take_from_owners"][kernel] == 6
        assert kernels["sum_over_ranks"] == {kernel: 4 * steps}
        assert (captures > 0) == (mode in ("replay", "graph"))
        assert ("inductor" in kernels["own_rows"]) == (mode == "graph")


@pytest.mark.parametrize("name", PLAIN)
def test_replay_has_the_bits_of_eager(found, name):
    assert found[2][0][name, "replay", None][0] == found[2][0][name, "eager", None][0]


@pytest.mark.parametrize(("name", "quantize"), [(name, quantize) for name, _, quantize in CASES[2] if quantize])
def test_quantised_shares_are_as_close_to_the_model_as_one_ranks_copy(found, folders, name, quantize):
    results, kernels, _ = found[2][0][name, "replay", quantize]
    exact, rounded = (logprobs(alone(folders[name], quantize=each))[:, 0] for each in (None, quantize))
    error, loss = ((each - exact).square().mean().sqrt() for each in (logprobs(results)[:, 0], rounded))
    assert "quantised_linear" in kernels
    assert 0 < error < 1.5 * loss
    if name.startswith("aligned"):  # the very same codes
        assert (logprobs(results)[:, 0] - rounded).square().mean().sqrt() < 0.5 * loss


def run_batched_and_alone(folder):
    return {cache: run_three_ways(folder, cache) for cache in (None, "int8")}


def run_three_ways(folder, cache):
    params, found = gs.SamplingParams(8, temperature=1, seed=3, logprobs=200), []
    for options in ({"mode": "replay"}, {"max_batch_size": 1, "max_prefill_tokens": 3}, {"speculate": folder}):
        with engine(folder, dtype="bfloat16", tensor_parallel=3, quantize_cache=cache, **options) as split:
            found.append(split.generate(tiny.ids(13, 2, 7, 20, 5), params) if split.rank == 0 else None)
    return found, split.report.drafted, split.report.kernels


def test_on_three_ranks_a_requests_bits_depend_on_neither_batch_nor_chunks_nor_drafts(folders):
    found = on_ranks(3, run_batched_and_alone, folders["3 KV heads"])[0]
    for cache, ((batched, one_by_one, speculated), drafted, kernels) in found.items():
        assert len(batched[0].top_logprobs[0]) == 127
        assert batched == one_by_one == speculated
        assert drafted > 0
        assert ("quantised_cache_write" in kernels) == bool(cache)


@pytest.mark.parametrize("name", ["sum_over_ranks", "take_from_owners", "join_over_ranks"])
def test_a_collective_has_the_properties_of_an_op(name):
    from graphswitch.ops import collectives

    gs.testing.check_op(getattr(collectives, name), examples=20, compiled=False)


@pytest.mark.parametrize("name", [*WHOLE, "multimodal"])
def test_a_model_that_cannot_be_split_is_refused_with_that_reason(name, tmp_path):
    folder = saved(multimodal.model("Gemma3") if name == "multimodal" else tiny.model(name), tmp_path)
    with pytest.raises(ValueError, match="cannot be split over ranks yet; use tensor_parallel=1"):
        ModelLoader(folder, None, None, "cpu", None, Quantisation(), Place(0, 2, 0))

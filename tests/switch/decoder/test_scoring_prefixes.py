"""Scoring reuses prefixes, between calls and between rows, with a cold call's bits."""

from concurrent.futures import ThreadPoolExecutor

import cores
import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs
from graphswitch.core.core import EngineCore
from graphswitch.core.model_runner import ModelRunner
from graphswitch.models.forward.decoder import Forward
from graphswitch.models.parts import Head

KINDS = ["Llama", "Mistral", "Qwen2", "Gemma4", "Mixtral", "DeepseekV3", *tiny.RECURRENT]


def choices(shared=100, count=4, own=9):
    document, *endings = tiny.ids(shared, *[own] * count)
    return [document + ending for ending in endings]


def score(model, inputs, mode="eager", prefix_cache=None, **options):
    inputs = inputs if isinstance(inputs, dict) else {"input_ids": torch.tensor(inputs)}
    with gs.mode(mode, strict=True, prefix_cache=prefix_cache) as scope, torch.no_grad():
        return model(**inputs, **options), scope.report.reused_tokens


def assert_cold_bits(model, inputs, reused, mode="eager", **options):
    (warm, found), (cold, none) = (score(model, inputs, mode, each, **options) for each in (None, False))
    assert (found, none) == (reused, 0)
    assert torch.equal(warm[0], cold[0])


@pytest.fixture
def head_rows(monkeypatch):
    rows, logits = [], EngineCore.logits
    monkeypatch.setattr(EngineCore, "logits", lambda *args, **kw: rows.append(len(args[2])) or logits(*args, **kw))
    return rows


@pytest.mark.parametrize("name", KINDS)
def test_rows_and_later_calls_share_a_prefix(name):
    model, rows = tiny.model(name, torch.bfloat16), choices(count=6)
    assert_cold_bits(model, rows[:4], 3 * 96)
    assert_cold_bits(model, rows[4:5], 96)
    assert_cold_bits(model, rows[5:], 96, logits_to_keep=3)
    assert cores.shared(model).cache.pool.in_use == 0


@pytest.mark.parametrize("mode", ["auto", "replay", "graph"])
def test_every_fast_mode_shares(model, mode):
    assert_cold_bits(model, choices(own=29), 3 * 96, mode)


def test_a_prefix_longer_than_a_step_is_computed_once(model, monkeypatch, head_rows):
    tokens, execute = [], ModelRunner.execute
    monkeypatch.setattr(ModelRunner, "execute", lambda *args: tokens.extend(args[1].values()) or execute(*args))
    score(model, choices(640, 16, 8))
    assert sum(tokens) == sum(head_rows) == 640 + 16 * 8


def test_a_prefix_keeps_its_logits_once_it_has_come_twice(model, head_rows):
    for row in choices():
        score(model, [row])
    assert head_rows == [109, 109, 13, 13]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_logits_are_rounded_as_they_are_made_and_keep_their_bits(monkeypatch, dtype, quantize):
    def logits():
        with gs.mode("eager", strict=True, quantize=quantize, prefix_cache=False), torch.no_grad():
            return model(torch.tensor(tiny.ids(40, 40))).logits

    model, calls, rounded_logits = tiny.llama(dtype), [], Forward.rounded_logits
    monkeypatch.setattr(Forward, "rounded_logits", lambda *args: calls.append(len(args[1])) or rounded_logits(*args))
    at_once = logits()
    monkeypatch.setattr(Head, "is_one_matmul", False)
    assert torch.equal(at_once, logits()) and at_once.dtype == dtype and calls == [80]


def test_writing_to_a_result_spoils_nothing(model):
    for _ in range(3):
        score(model, choices())[0].logits.zero_()
        score(model.model, choices())[0].last_hidden_state.zero_()
    assert_cold_bits(model, choices(), 4 * 96)
    assert_cold_bits(model.model, choices(), 4 * 96)


@pytest.mark.parametrize("where", ["left", "right", "middle"])
@pytest.mark.parametrize("kept", [0, 1])
def test_padding_is_no_part_of_a_prefix(model, where, kept):
    rows = [row[:length] for row, length in zip(choices(), (109, 102, 105, 70), strict=True)]
    inputs = tiny.padded(rows)
    for row, length in enumerate(map(len, rows)):
        start = {"left": 109, "right": 0, "middle": 40}[where]
        for tensor in inputs.values():
            end = 109 if where == "right" else 109 - length + start
            if where != "left":
                tensor[row, :end] = tensor[row, :end].roll(length - 109)
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_cold_bits(model, inputs, 2 * 96 + 64, logits_to_keep=kept)
    assert_cold_bits(model, inputs, 3 * 96 + 64, logits_to_keep=kept)


def test_other_positions_share_nothing(model):
    rows = choices()
    score(model, rows)
    assert_cold_bits(model, rows, 0, position_ids=torch.arange(5, 114)[None])


def test_a_prefix_that_only_generate_has_read_serves_the_last_token_alone(model):
    rows = choices()
    tiny.generate(model, tiny.padded(rows[:1]))
    assert_cold_bits(model, rows[1:2], 96, logits_to_keep=1)
    assert_cold_bits(model, rows[2:3], 0)
    assert_cold_bits(model, rows[3:], 96)


@pytest.mark.parametrize("name", ["Llama", "Qwen2", *tiny.RECURRENT])
def test_the_cache_that_comes_back_can_be_continued(name):
    def continued(prefix_cache):
        cache = tiny.cache_of(score(model, choices(), prefix_cache=prefix_cache)[0])
        return score(model, [[5, 6]] * 4, **tiny.as_argument(cache))[0].logits

    model = tiny.model(name)
    assert torch.equal(continued(True), continued(False))


@pytest.mark.parametrize("is_direct", [False, True])
def test_a_cache_that_keeps_every_token_takes_no_prefix_whose_windows_are_gone(is_direct):
    def keys(prefix_cache):
        cache = hf.DynamicCache()
        with gs.mode("eager", prefix_cache=prefix_cache), torch.no_grad():
            if is_direct:
                model(**inputs, **tiny.as_argument(cache), logits_to_keep=1)
            else:
                model.generate(**inputs, **tiny.as_argument(cache), max_new_tokens=2)
        return cache.layers[0].keys

    model, inputs = tiny.model("Mistral"), tiny.prompts(1500)
    tiny.generate(model, inputs)
    assert torch.equal(keys(True), keys(False))


@pytest.mark.parametrize("weight", ["lm_head.weight", "model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_nothing_of_old_weights_is_reused(model, weight):
    for _ in range(2):
        score(model, choices())
    model.get_parameter(weight).data[-1] += 1
    assert_cold_bits(model, choices(), 3 * 96)


def test_what_scoring_keeps_counts_as_idle_memory():
    model = tiny.llama(vocab_size=16_000)
    gs.free_memory()
    score(model, choices())
    cache = cores.shared(model).cache
    assert cache.logits.nbytes == 96 * 16_000 * 4 < gs.idle_memory()
    try:
        gs.set_idle_limit(2**23)
        assert_cold_bits(model, choices(), 4 * 96)
        assert 0 < cache.logits.nbytes < gs.idle_memory() <= 2**23
    finally:
        gs.set_idle_limit(None)
    gs.free_memory()
    assert gs.idle_memory() == 0


@pytest.mark.parametrize("name", ["Llama", "Mistral", "Qwen3_5"])
@pytest.mark.parametrize("options", [{}, {"num_blocks": 8}, {"max_prefill_tokens": 50}], ids=str)
def test_an_engine_s_prompt_logprobs_share_prefixes(name, options):
    def scores(result):
        return result.prompt_logprobs, result.prompt_top_logprobs, result.token_ids

    model, rows = tiny.model(name), choices(96, 5)
    with gs.Engine(model, mode="eager", **options) as engine:
        for alternatives in (2, 2, 0):
            params = gs.SamplingParams(40, prompt_logprobs=alternatives, ignore_eos=True)
            results = engine.generate(rows, params)
            assert [result.cached_tokens for result in results[1:]] == [96] * 4
            assert [scores(result) for result in results] == [scores(tiny.alone(model, row, params)) for row in rows]
            results[1].prompt_logprobs.clear()


def test_an_engine_scores_a_shared_block_once_and_only_for_one_salt(model, head_rows):
    rows = choices(96, 3)
    with gs.Engine(model, mode="eager") as engine:
        for row, salt in zip(rows, "aab", strict=True):
            engine.generate([row], gs.SamplingParams(1, prompt_logprobs=1, cache_salt=salt))
    assert head_rows == [104, 32 + 8, 104]


def test_a_logits_processor_may_score_with_the_model_that_is_generating(model):
    def guided(ids, scores):
        return scores + model(ids).logits[:, -1]

    inputs = tiny.prompts(70)
    with gs.mode("eager", strict=True) as scope:
        ours = model.generate(**inputs, max_new_tokens=4, logits_processor=[guided])
    assert scope.report.reused_tokens == 3 * 64
    assert torch.equal(ours, model.generate(**inputs, max_new_tokens=4, logits_processor=[guided]))


def test_threads_score_and_generate_on_one_model_at_once(model):
    def work(index):
        if index % 3:
            return score(model, rows[index : index + 2], prefix_cache=reuses)[0].logits
        with gs.mode(prefix_cache=reuses):
            return tiny.logits(model, tiny.padded([rows[index]]))

    rows, results = choices(600, 13), []
    for reuses in (True, False):  # noqa: B007
        with ThreadPoolExecutor(4) as pool:
            results.append(list(pool.map(work, range(12))))
    assert all(map(torch.equal, *results))
    assert cores.shared(model).cache.pool.in_use == 0

"""Recurrent states and sliding windows: whatever happens to a request, its bits stay its own."""

import copy
import pickle

import cores
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from sweeps import has_transformers, mostly_long

import graphswitch as gs
from graphswitch.eager.cpu import forced_threads

KINDS = [*tiny.RECURRENT, "Gemma4", "Mistral"]
each_kind = pytest.mark.parametrize("name", KINDS)
each_recurrent = pytest.mark.parametrize("name", tiny.RECURRENT)
PARAMS = gs.SamplingParams(20, logprobs=True, repetition_penalty=0.4)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=0)


@pytest.mark.parametrize("name", mostly_long(KINDS, "Lfm2", "Mistral"))
def test_bits_survive_chunks_preemption_prefixes_drafts_and_shrinking(name, share):
    model, drafter, seen = tiny.model(name, torch.bfloat16), tiny.model(name, torch.bfloat16), set()
    drafter.lm_head.weight.data = (
        drafter.lm_head.weight + 0.03 * torch.randn(97, 64, generator=torch.Generator()).bfloat16()
    )
    stem, other = tiny.ids(70, 30)
    rows = [stem[:shared] + other[:own] for shared in (1, 23, 48, 70) for own in (0, 9, 30)]
    expected = [tiny.alone(model, row, PARAMS) for row in rows]

    @settings(max_examples=share(100))
    @given(
        batches=st.lists(st.lists(st.integers(0, len(rows) - 1), min_size=2, max_size=5), min_size=2, max_size=3),
        limit=st.sampled_from([None, 0, 30_000]),
        mode=st.sampled_from(["eager", "replay"]),
        max_prefill_tokens=st.sampled_from([3, 17, 512]),
        block_size=st.sampled_from([7, 4, 16]),
        num_blocks=st.sampled_from([31, None]),
        speculate=st.sampled_from([drafter, "ngram", None]),
    )
    def check(batches, limit, **options):
        gs.set_idle_limit(limit)
        with gs.Engine(model, tiny.tokenizer(), strict=True, **options) as engine, forced_threads(2):
            for batch in batches:
                assert engine.generate([rows[i] for i in batch], PARAMS) == [expected[i] for i in batch]
            stats, report = engine.stats, engine.report
        assert stats.blocks_in_use == 0
        counts = stats.preemptions, stats.reused_tokens, report.accepted, report.drafted - report.accepted
        seen.update(index for index, count in enumerate(counts) if count)

    try:
        check()
    finally:
        gs.set_idle_limit(None)
    assert seen == {0, 1, 2, 3}


@each_kind
def test_a_chat_starts_from_its_last_answer_and_a_shared_beginning_is_learnt(name):
    model, (document, *questions) = tiny.model(name), tiny.ids(700, 600, 600, 600)

    def ask(prompt, model=model):
        with gs.mode("eager") as scope:
            result = model.generate(
                torch.tensor([prompt]), max_new_tokens=40, return_dict_in_generate=True, output_logits=True
            )
        return result.sequences[0].tolist(), torch.cat(result.logits), scope.report.reused_tokens

    turn, _, _ = ask(document)
    _, logits, reused = ask(turn + questions[0])
    assert reused == 736
    assert torch.equal(logits, ask(turn + questions[0], tiny.model(name))[1])
    assert ask(document[:-40] + questions[0][:5])[2] == (512 if name in tiny.RECURRENT else 0)
    results = [ask(document[:100] + question) for question in questions]
    assert [reused for _, _, reused in results] == [0, 96, 96]
    assert torch.equal(results[2][1], ask(document[:100] + questions[2], tiny.model(name))[1])


@each_kind
def test_rows_with_one_prompt_read_it_once(name):
    model, inputs = tiny.model(name), tiny.padded(tiny.ids(700) * 3)
    with gs.mode("replay", prefix_cache=False) as scope:
        logits = tiny.logits(model, inputs, "replay")
    assert scope.report.reused_tokens == 2 * 672
    assert torch.equal(logits, tiny.logits(model, tiny.prompts(700)).expand_as(logits))


@each_kind
@pytest.mark.parametrize("modes", [("replay", "stock", "eager"), ("stock", "eager", "replay")], ids="-".join)
def test_a_cache_passes_between_stock_and_us_and_copies_go_their_own_ways(name, modes):
    model, inputs, more = tiny.model(name), tiny.prompts(620, 590), tiny.prompts(9, 9, seed=1)["input_ids"]

    def run(modes):
        cache, mask, logits = hf.DynamicCache(config=model.config), inputs["attention_mask"], []
        for mode, ids in zip(modes, (inputs["input_ids"], more, more[:, :1]), strict=True):
            mask = torch.cat([mask, torch.ones_like(ids)], dim=1) if logits else mask
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            with gs.mode(mode, strict=True, invariant=True), torch.no_grad():
                model(
                    ids.flip(0), attention_mask=mask, position_ids=positions, **tiny.as_argument(copy.deepcopy(cache))
                )
                logits.append(
                    model(ids, attention_mask=mask, position_ids=positions, **tiny.as_argument(cache)).logits[:, -1]
                )
            gs.free_memory()
        return logits, pickle.loads(pickle.dumps(cache))

    (ours, cache), (theirs, expected) = run(modes), run(["stock"] * 3)
    close(ours, theirs)
    for layer, stock in zip(cache.layers, expected.layers, strict=True):
        assert (type(layer), vars(layer).keys()) == (type(stock), vars(stock).keys())
        if hasattr(stock, "conv_states"):
            close(*([t for t in (x.conv_states[0], x.recurrent_states[0]) if t is not None] for x in (layer, stock)))
            assert not hasattr(stock, "get_seq_length") or layer.get_seq_length() == 630


@each_kind
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}], ids=str)
def test_beams_and_lookup_give_stock_s_tokens(name, options):
    model, inputs = tiny.model(name), tiny.padded([tiny.ids(20)[0] * 2])
    if name == "Qwen3_5" and "prompt_lookup_num_tokens" in options and not has_transformers("5.26"):
        pytest.skip("earlier transformers may refuse to draft for it")
    options = options | {"max_new_tokens": 40}
    with gs.mode(invariant=True):
        assert torch.equal(
            tiny.generate(model, inputs, "replay", **options), tiny.generate(model, inputs, "stock", **options)
        )


@each_recurrent
def test_a_failed_step_leaves_the_states_as_they_were(name):
    model, calls = tiny.model(name), iter(range(10**6))
    expected = tiny.alone(model, tiny.ids(9)[0], PARAMS)

    def flaky(*arguments):
        if next(calls) == 5:
            raise RuntimeError("once")
        return gs.ops.update_state.definition(*arguments)

    kernels = gs.ops.update_state.kernels
    try:
        gs.ops.update_state.kernel(flaky)
        assert gs.Engine(model, tiny.tokenizer()).generate(tiny.ids(9) * 2, PARAMS) == [expected] * 2
    finally:
        gs.ops.update_state.kernels = kernels


@each_recurrent
def test_padding_that_stock_counts_means_the_model_s_own_code(name):
    model, inputs = tiny.model(name, conv_bias=True), tiny.prompts(9, 4)
    inputs = inputs if name == "Lfm2" else {key: value.flip(1) for key, value in inputs.items()}
    with gs.mode("eager") as scope, torch.no_grad():
        ours = model(**inputs).logits
    close(ours, model(**inputs).logits)
    assert set(scope.report.ways) == {"swapped"}


@pytest.mark.parametrize("through", ["generate", "forward"])
def test_a_windowed_layer_keeps_its_window_and_one_chunk_of_16_000_tokens(through):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "num_attention_heads": 2}
    model = tiny.model("Gemma3", sliding_window=512, max_position_embeddings=32_768, **sizes)
    with gs.mode("replay", strict=True), torch.no_grad():
        for seed in range(2):
            ids = tiny.prompts(16_000, seed=seed)["input_ids"]
            model.generate(ids, max_new_tokens=70) if through == "generate" else model(ids, logits_to_keep=1)
            with cores.shared(model).cache.locked() as (windowed, whole):
                assert len(windowed[0]) * 32 == (512 + 512) * (1 + seed)  # and a kept prefix's
                assert len(whole[0]) * 32 >= 16_000


def test_a_cache_that_stock_keeps_whole_can_be_cropped_far_back():
    model, ids = tiny.model("Mistral"), tiny.prompts(700)["input_ids"]

    def run(mode):
        with gs.mode(mode, strict=True), torch.no_grad():
            model.generate(ids, max_new_tokens=40, **tiny.as_argument(cache := hf.DynamicCache()))
            cache.crop(-690)
            return model(ids[:, :3], **tiny.as_argument(cache)).logits

    close(run("eager"), run("stock"))


@each_kind
def test_after_a_warm_up_nothing_is_captured(name):
    model = tiny.model(name)
    assert gs.warm_up(model, "replay", max_batch_size=4, max_length=1000).captures > 0
    with gs.mode("replay") as scope:
        for seed in range(6):
            model.generate(**tiny.prompts(900, 40, 300, 70, seed=seed), max_new_tokens=40)
    assert (scope.report.captures, scope.report.ways) == (0, {"decoder": 6})

"""The language model of a multimodal class runs on the built-in decoder, with or without images."""

import multimodal
import pytest
import tiny
import torch
from sweeps import mostly_long, needs_images

import graphswitch as gs

each_architecture = pytest.mark.parametrize("name", multimodal.ARCHITECTURES)
each_kind = pytest.mark.parametrize("name", ["Idefics3", "Gemma3", "Gemma4", "Qwen3VL", "Qwen3_5"])
FED = torch.tensor([[5, multimodal.IMAGE, 7, multimodal.END, 9]])  # which a model may pick too


def run(mode, function):
    with gs.mode(mode, strict=True) as scope, torch.no_grad():
        result = function()
    assert mode == "stock" or set(scope.report.ways) == {"decoder"}, scope.report
    return result, scope.report


def logits(model, inputs, mode, **options):
    options |= tiny.forcing(FED.expand(len(inputs["input_ids"]), -1))
    result, report = run(
        mode, lambda: model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    )
    return torch.stack(result.logits, dim=1), report


@each_architecture
@pytest.mark.parametrize(
    "rows",
    [pytest.param([(9,), (4,)], id="text"), pytest.param([(3, 5), (12,), (2, 1, 8)], id="images", marks=needs_images)],
)
def test_generate_gives_stock_s_logits(name, rows):
    model, inputs = multimodal.model(name), multimodal.inputs(name, *rows)
    (theirs, _), (eager, _), (replay, report) = (logits(model, inputs, mode) for mode in ("stock", "eager", "replay"))
    torch.testing.assert_close(eager, theirs, atol=5e-5, rtol=0)
    assert torch.equal(eager, replay)
    assert report.captures > 0


@each_kind
def test_images_give_stock_s_tokens_whether_or_not_transformers_can_encode_them_apart(name):
    model, inputs = multimodal.model(name), multimodal.inputs(name, (3, 5), (2, 6))
    assert torch.equal(*(tiny.generate(model, inputs, mode, max_new_tokens=4) for mode in ("replay", "stock")))


@pytest.mark.parametrize("name", mostly_long(["Qwen3_5", "Gemma4", "Qwen3VL"]))
@needs_images
def test_it_compiles(name):
    model, inputs = multimodal.model(name), multimodal.inputs(name, (3, 5), (12,))
    torch.testing.assert_close(logits(model, inputs, "graph")[0], logits(model, inputs, "stock")[0], atol=5e-5, rtol=0)


@each_architecture
@needs_images
def test_direct_calls_and_beams_give_stock_s_results(name):
    model, inputs = multimodal.model(name), multimodal.inputs(name, (3, 5), (2, 6))

    def by_hand():
        first = model(**inputs)
        return first, model(torch.tensor([[5], [6]]), **tiny.as_argument(tiny.cache_of(first)))

    for ours, theirs in zip(run("replay", by_hand)[0], run("stock", by_hand)[0], strict=True):
        torch.testing.assert_close(ours.logits, theirs.logits, atol=5e-5, rtol=0)
        assert (type(ours), ours.keys()) == (type(theirs), theirs.keys())
    ours, theirs = (
        run(mode, lambda: model.generate(**inputs, num_beams=2, max_new_tokens=4))[0] for mode in ("eager", "stock")
    )
    assert torch.equal(ours, theirs)


@each_kind
@needs_images
def test_a_conversation_goes_on_from_its_cache(name):
    model, inputs = multimodal.model(name), multimodal.inputs(name, (3, 5))

    def two_turns(mode):
        first, _ = run(mode, lambda: model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True))
        ids = torch.cat([first.sequences, torch.tensor([[7, 8, 9]])], dim=1)
        return logits(
            model,
            {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
            mode,
            **tiny.as_argument(tiny.cache_of(first)),
        )[0]

    torch.testing.assert_close(two_turns("replay"), two_turns("stock"), atol=5e-5, rtol=0)


@each_kind
@needs_images
def test_the_prefix_cache_tells_two_images_apart(name):
    model, (one, other) = multimodal.model(name), (multimodal.inputs(name, (58, 40), seed=seed) for seed in range(2))
    cold, _ = logits(multimodal.model(name), other, "eager")
    logits(model, one, "eager")
    results = [logits(model, other, "eager") for _ in range(2)]
    assert all(torch.equal(result, cold) for result, _ in results)
    assert [report.reused_tokens for _, report in results] == [0 if name == "Qwen3_5" else 32, 96]


@each_kind
@needs_images
def test_rows_with_one_text_and_two_images_share_nothing(name):
    model, inputs = multimodal.model(name), multimodal.inputs(name, (3, 40), (3, 40))
    torch.testing.assert_close(logits(model, inputs, "eager")[0], logits(model, inputs, "stock")[0], atol=5e-5, rtol=0)


@each_kind
@needs_images
def test_the_engine_takes_a_processor_s_prompts_and_their_bits_are_their_own(name):
    model, params = multimodal.model(name), gs.SamplingParams(24, logprobs=True)
    prompts = [multimodal.inputs(name, row) for row in [(3, 5), (20,), (2, 1, 8), (3, 5)]]
    expected = [tiny.alone(model, prompt, params) for prompt in prompts]
    for prompt, result in zip(prompts, expected, strict=True):
        assert model.generate(**prompt, max_new_tokens=24)[0, -24:].tolist() == result.token_ids
    options = {"mode": "replay", "max_prefill_tokens": 5, "block_size": 4, "num_blocks": 16, "speculate": "ngram"}
    with gs.Engine(model, tiny.tokenizer(), strict=True, **options) as engine:
        assert engine.generate(prompts, params) == expected
        assert engine.stats.preemptions > 0


@each_kind
@needs_images
def test_an_engine_by_name_sees_images_when_quantised_too(name, tmp_path):
    multimodal.model(name).save_pretrained(tmp_path)
    prompts = [multimodal.inputs(name, (3, 5), seed=seed) for seed in (0, 0, 1)]
    with gs.Engine(tmp_path, quantize="int8", strict=True) as engine:
        first, same, other = engine.generate(prompts, gs.SamplingParams(3, logprobs=True))
    assert first == same != other


@needs_images
def test_a_prompt_that_the_engine_cannot_read_is_refused():
    inputs, engine = multimodal.inputs("Gemma3", (3, 5)), gs.Engine(multimodal.model("Gemma3"))
    for prompt, words in [
        (multimodal.inputs("Gemma3", (3, 5), (4,)), "one prompt at a time"),
        (inputs | {"input_features": torch.ones(1)}, "cannot give this model the prompt's input_features"),
        (inputs | {"pixel_values": inputs["pixel_values"].repeat(2, 1, 1, 1)}, "9 image tokens, but vectors for 18"),
        (inputs | {"input_ids": inputs["input_ids"].tolist()}, "return_tensors"),
    ]:
        with pytest.raises(ValueError, match=words):
            engine.generate(prompt)
    with pytest.raises(ValueError, match="cannot give this model the prompt's pixel_values"):
        gs.Engine(tiny.llama()).generate(inputs)


@pytest.mark.parametrize("name", mostly_long(["Gemma4", "Qwen3_5", "Gemma3", "Qwen3VL", "Idefics3"], "Qwen3_5"))
@needs_images
def test_verify_judges_a_call_with_images(name):
    model, inputs = multimodal.model(name), multimodal.inputs(name, (3, 5), (12,))
    result = gs.verify(lambda: model.generate(**inputs, max_new_tokens=4), modes=["eager", "replay"])
    assert result.ok, str(result)
    assert result.modes["eager"].max_error < 1e-4


@needs_images
def test_an_image_that_sees_beyond_the_window_runs_the_model_s_own_code():
    model, inputs = multimodal.model("Gemma4Unified"), multimodal.inputs("Gemma4Unified", (3, 5))
    model.config.text_config.sliding_window = 8
    expected = model.generate(**inputs, max_new_tokens=4)
    with gs.mode("eager") as scope:
        assert torch.equal(model.generate(**inputs, max_new_tokens=4), expected)
    assert "an image of 9 tokens is longer" in scope.report.reasons[0]

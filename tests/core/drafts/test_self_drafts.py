"""A model that drafts for itself gives all that `eager` gives, bit for bit."""

import json

import chatting
import multimodal
import peft
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from sweeps import needs_images

import graphswitch as gs
from graphswitch.core.model_runner import ModelRunner

EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}


def generate(model, inputs, mode, speculate, scope_options=None, **options):
    torch.manual_seed(3)
    with gs.mode(mode, strict=True, speculate=speculate, **scope_options or {}) as scope:
        return model.generate(**inputs, **{"max_new_tokens": 24} | options), scope.report


def assert_drafts_change_nothing(model, inputs, mode="auto", scope_options=None, **options):
    plain, _ = generate(model, inputs, "eager", False, scope_options, **EVERYTHING, **options)
    drafted, report = generate(model, inputs, mode, "self", scope_options, **EVERYTHING, **options)
    assert report.drafts["self"] > 0
    assert torch.equal(drafted.sequences, plain.sequences)
    assert torch.equal(torch.stack(drafted.logits), torch.stack(plain.logits))
    assert torch.equal(torch.stack(drafted.scores), torch.stack(plain.scores))
    # The caches are the same if the next call on each gives the same logits.
    if "pixel_values" not in inputs:
        with gs.mode("eager", strict=True), torch.no_grad():
            after = [
                model(each.sequences[:, -1:], **tiny.as_argument(tiny.cache_of(each))) for each in (drafted, plain)
            ]
        assert torch.equal(after[0].logits, after[1].logits)
    return report


@pytest.mark.parametrize("name", ["Llama", *tiny.ARCHITECTURES])
@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_every_architecture_gives_eager_s_tokens_logits_and_cache(name, options):
    report = assert_drafts_change_nothing(tiny.model(name, torch.bfloat16), tiny.prompts(21), **options)
    assert report.accepted > 0
    assert "quantised_linear" in report.kernels


@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_a_named_mode_drafts_only_when_asked(mode):
    model, inputs = tiny.gpt2(), tiny.prompts(5)
    assert_drafts_change_nothing(model, inputs, mode)
    report = generate(model, inputs, mode, None)[1]
    assert (report.drafted, report.why_not_drafted) == (0, None)


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "lossless"}, {"quantize_cache": "int8"}])
def test_quantised_weights_and_caches_draft_too(options):
    assert_drafts_change_nothing(tiny.llama(torch.bfloat16), tiny.prompts(9), scope_options=options)


def test_the_drafter_has_the_adapters(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear", init_lora_weights=False)
    report = assert_drafts_change_nothing(peft.get_peft_model(model, config).eval(), tiny.prompts(9), max_new_tokens=60)
    assert report.acceptance_rate > 0.5


@needs_images
@pytest.mark.parametrize("name", ["Idefics3", "Gemma3", "Qwen3VL", "Qwen3_5"])
def test_a_prompt_with_images_drafts_too(name):
    assert assert_drafts_change_nothing(multimodal.model(name), multimodal.inputs(name, (3, 5))).accepted > 0


class Listener:
    """A streamer and a stopping criterion that note all that they are given."""

    def __init__(self, stops_at):
        self.calls, self.stops_at = [], torch.tensor(stops_at)

    def put(self, tokens):
        self.calls.append(("put", tokens.tolist()))

    def end(self):
        self.calls.append(("end",))

    def __call__(self, input_ids, scores, **_):
        self.calls.append(("criterion", input_ids.tolist()))
        return self.stops_at[: len(input_ids)] <= input_ids.shape[1]


def test_callbacks_get_eager_s_calls_for_any_batch_and_any_ending(share):
    models = {name: tiny.model(name) for name in ("Llama", "Mistral", "Lfm2", "GraniteMoe")}
    drafted = []

    @settings(max_examples=share(400))
    @given(
        name=st.sampled_from(list(models)),
        lengths=st.lists(st.integers(1, 40), min_size=1, max_size=4),
        stops_at=st.lists(st.integers(1, 90), min_size=4, max_size=4),
        listens=st.sampled_from(["streamer", "criterion", "both", "neither"]),
        ends=st.none() | st.lists(st.integers(3, tiny.VOCAB - 1), min_size=1, max_size=6),
        new_tokens=st.integers(1, 40),
        sampling=st.sampled_from([{}, SAMPLED]),
        speculate=st.sampled_from(["self", "self", "ngram"]),
    )
    def check(name, lengths, stops_at, listens, ends, new_tokens, sampling, speculate):
        def run(mode, speculate):
            listener, options = Listener(stops_at), {"max_new_tokens": new_tokens, "eos_token_id": ends, **sampling}
            if listens in ("streamer", "both"):
                options["streamer"] = listener
            if listens in ("criterion", "both"):
                options["stopping_criteria"] = hf.StoppingCriteriaList([listener])
            output, report = generate(models[name], tiny.prompts(*lengths), mode, speculate, **options)
            drafted.append(report.accepted)
            return output.tolist(), listener.calls, report.new_tokens

        assert run("auto", speculate) == run("eager", False)

    check()
    assert sum(drafted) > 100


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_engine_gives_the_same_results_and_log_probabilities(model, temperature):
    rows, params = tiny.ids(4, 9, 30), gs.SamplingParams(40, temperature=temperature, seed=1, logprobs=True)
    with gs.Engine(model, speculate="self", strict=True) as engine, gs.Engine(model, mode="eager") as plain:
        assert engine.generate(rows, params) == plain.generate(rows, params)
        assert engine.report.drafts["self"] > engine.report.accepted > 0
        with gs.mode("auto", speculate=False) as scope:
            engine.generate(rows, params)
    assert (scope.report.new_tokens, scope.report.drafted) == (120, 0)


def test_drafts_keep_to_a_schema():
    model, params = chatting.model(), gs.SamplingParams(200, temperature=1, seed=2, json_schema=chatting.PERSON)
    with gs.Engine(model, chatting.tokenizer(), speculate="self", strict=True) as engine:
        [result] = engine.generate(["Who?"], params)
    with gs.Engine(model, chatting.tokenizer(), mode="eager") as plain:
        assert [result] == plain.generate(["Who?"], params)
    assert json.loads(result.text)
    assert engine.report.accepted > 0


def test_verify_checks_drafts_whether_or_not_they_would_pay(model, monkeypatch):
    steps, draft = [], ModelRunner.draft
    monkeypatch.setattr(ModelRunner, "draft", lambda *args: (steps.append(None), draft(*args))[1])
    verification = gs.verify(lambda: model.generate(**tiny.prompts(7), max_new_tokens=12), modes=["auto"])
    assert verification, verification
    assert verification.modes["auto"].verdict == "identical bits"
    assert steps


def test_a_draft_that_overflows_spoils_no_earlier_row():
    torch.manual_seed(0)
    q, keys, values = torch.randn(3, 2, 16), torch.randn(1, 1, 16, 32), torch.randn(1, 1, 32, 16)
    values[0, 0, 7] = torch.inf
    tables, lengths = torch.zeros(3, 1, dtype=torch.long), torch.tensor([6, 7, 8])

    def attend(rows):
        return gs.ops.paged_attention(
            q[:rows], keys, values, tables[:rows], torch.arange(rows + 1), lengths[:rows], 1.0
        )

    with gs.mode("eager", strict=True), torch.no_grad():
        assert torch.equal(attend(3)[:2], attend(2))
        assert attend(2).isfinite().all() and not attend(3)[2].isfinite().any()


def test_the_copy_is_rotated_and_drafts_well_despite_outliers():
    model = tiny.llama()
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[::32] *= 100
        for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
            projection.weight.data[:, ::32] /= 100
    report = assert_drafts_change_nothing(model, tiny.prompts(9), max_new_tokens=80)
    assert "rotate_groups" in report.kernels
    assert report.acceptance_rate > 0.5

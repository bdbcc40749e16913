"""Grammars, biases, a prompt's own scores and salts, through the engine."""

import json
import re

import chatting
import jsonschema
import pytest
import torch
from chatting import PERSON

import graphswitch as gs

FORMATS = {
    "json_schema": (PERSON, lambda text: jsonschema.validate(json.loads(text), PERSON) is None),
    "regex": (r'[A-Zé]{2,5}/"\d{3}', re.compile(r'[A-Zé]{2,5}/"\d{3}').fullmatch),
    "choices": (["yes", 'n"o\n', "日本"], ["yes", 'n"o\n', "日本"].__contains__),
    "grammar": ('start: "(" two ")" | two\ntwo: /[a-z]/ "x"', re.compile(r"\([a-z]x\)|[a-z]x").fullmatch),
}


def new_engine(model=None, **options):
    return gs.Engine(model or chatting.model(), chatting.tokenizer(), **{"mode": "eager", "strict": True} | options)


def mixed():
    kinds = [{name: given} for name, (given, _) in FORMATS.items()] + [{}, {"logit_bias": {7: 4.0, 9: -100}}]
    each = [gs.SamplingParams(60, 1.0 * (seed > 0), seed=seed, **kind) for seed in range(3) for kind in kinds]
    return [f'{{"name": "a", "age": 1}} yes ({index})' for index in range(len(each))], each


@pytest.fixture(scope="module")
def solo():
    with new_engine(prefix_cache=False) as engine:
        return [engine.generate([prompt], params)[0] for prompt, params in zip(*mixed(), strict=True)]


def test_each_answer_keeps_to_its_format_and_ends(solo):
    for result, params in zip(solo, mixed()[1], strict=True):
        for name, (_, is_valid) in FORMATS.items():
            assert not getattr(params, name) or (result.finish_reason == "stop" and is_valid(result.text)), result


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "replay"},
        {"mode": "reference"},
        {"mode": "replay", "max_prefill_tokens": 7, "block_size": 4, "num_blocks": 40},
        pytest.param({"mode": "graph"}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_a_shared_batch_gives_each_its_solo_answer(solo, options):
    with new_engine(**options) as engine:
        assert engine.generate(*mixed()) == solo
        assert ("definition" in engine.report.kernels["steer_logits"]) == (engine.mode == "reference")
        assert bool(engine.report.captures) == (engine.mode in ("replay", "graph"))
        assert bool(engine.stats.preemptions) == ("num_blocks" in options)


@pytest.mark.parametrize("mode", ["eager", "replay"])
@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_drafts_keep_to_the_grammar(solo, mode, drafter):
    (prompts, each), model = mixed(), chatting.model()
    with new_engine(model, mode=mode, speculate=model if drafter == "itself" else drafter) as engine:
        results = engine.generate(prompts, each)
        assert engine.report.acceptance_rate > 0
    for result, alone, params in zip(results, solo, each, strict=True):
        assert params.temperature or result == alone
        assert all(is_valid(result.text) for name, (_, is_valid) in FORMATS.items() if getattr(params, name))


@pytest.mark.parametrize("name", ["Lfm2", "StableLm"])
def test_a_schema_holds_with_a_recurrent_state_and_on_a_model_s_own_code(name):
    with new_engine(chatting.model(name)) as engine:
        (result,) = engine.generate("Who?", gs.SamplingParams(80, json_schema=PERSON))
    jsonschema.validate(json.loads(result.text), PERSON)


def test_a_processor_cannot_lift_the_grammar_by_adding():
    params = gs.SamplingParams(choices=["no"], logits_processors=chatting.saying("yes", chatting.tokenizer()))
    with new_engine() as engine:
        assert engine.generate("Well?", params)[0].text == "no"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"json_schema": {"type": "nothing"}}, "cannot be used"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "cannot be set"),
        ({"json_schema": {"$ref": "file:///schema.json"}}, "cannot be used"),
        ({"json_schema": {"description": "a" * 2**17}}, "the limit is 131,072"),
        ({"regex": "(a"}, "cannot be used"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices cannot go together"),
        ({"regex": "a", "ignore_eos": True}, "leave out ignore_eos"),
        ({"choices": "yes"}, "choices must be a list"),
        ({"grammar": "start: missing"}, "cannot be used"),
        ({"logit_bias": {chatting.VOCAB: 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
    ],
)
def test_a_bad_format_is_refused_at_once(fields, message):
    with new_engine() as engine, pytest.raises((TypeError, ValueError), match=message):
        engine.submit("Hello", gs.SamplingParams(**fields))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_request_whose_bans_leave_its_grammar_no_token_fails_alone(temperature):
    banned = chatting.tokenizer().encode("b")
    with new_engine() as engine:
        stuck = engine.submit("Hello", gs.SamplingParams(9, temperature, regex="ab", banned_token_ids=banned))
        other = engine.submit("Hello", gs.SamplingParams(9, regex="ab"))
        with pytest.raises(Exception, match="every token is ruled out"):
            stuck.result()
        assert other.result().text == "ab"


def test_biases_are_added_to_the_logits():
    model, biases = chatting.model(), {"40": 2.5, 41: 2.0, 42: -100}
    with new_engine(model) as engine:
        (result,) = engine.generate([[5, 6]], gs.SamplingParams(20, logit_bias=biases, ignore_eos=True))
    logits = model(torch.tensor([[5, 6, *result.token_ids]])).logits[0, 1:-1].detach()
    logits[:, [40, 41, 42]] += torch.tensor([2.5, 2.0, -100])
    assert result.token_ids == logits.argmax(1).tolist() and {40, 41} & {*result.token_ids}


@pytest.mark.parametrize("options", [{}, {"max_prefill_tokens": 7, "block_size": 4, "num_blocks": 90}], ids=str)
def test_a_prompt_s_scores_are_stock_s_even_when_its_prefix_is_cached(options):
    model, prompts = chatting.model(), [list(range(3, 203)), list(range(50, 190)), [9]]
    with new_engine(model, **options) as engine:
        engine.generate(prompts, gs.SamplingParams(1))
        results = engine.generate(prompts, gs.SamplingParams(40, prompt_logprobs=2, ignore_eos=True))
        assert bool(engine.stats.preemptions) == bool(options)
    for prompt, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1).detach()
        torch.testing.assert_close(torch.tensor(result.prompt_logprobs), expected[range(len(expected)), prompt[1:]])
        assert [list(top) for top in result.prompt_top_logprobs] == expected.topk(2).indices.tolist()


def test_only_requests_with_one_salt_share_a_prefix():
    with new_engine(max_prefill_tokens=32) as engine:
        salts = ["a", "b", "", "a", "b", ""]
        results = [engine.generate("x" * 70, gs.SamplingParams(2, cache_salt=salt))[0] for salt in salts]
        assert [result.cached_tokens for result in results] == [0, 0, 0, 64, 64, 64]
        together = engine.generate(["y" * 70] * 3, [gs.SamplingParams(2, cache_salt=salt) for salt in "cdc"])
        assert [result.cached_tokens for result in together] == [0, 0, 64]

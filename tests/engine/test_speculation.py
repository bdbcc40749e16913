from dataclasses import replace

import pytest
import tiny
import torch

import graphswitch as gs
from graphswitch import SamplingParams as Params

REPEATING = Params(60, repetition_penalty=0.5, frequency_penalty=0.02, logprobs=True)


def near(model):
    """A draft model that mostly agrees."""
    drafter = tiny.llama(num_hidden_layers=1)
    drafter.load_state_dict(model.state_dict(), strict=False)
    return drafter


@pytest.fixture
def model():
    model = tiny.llama(num_hidden_layers=6)
    for layer in model.model.layers[1:]:
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02
    return model


@pytest.mark.parametrize("source", ["ngram", "model"])
@pytest.mark.parametrize("temperature", [0, 0.5])
def test_drafts_never_change_the_answer(model, mode, source, temperature):
    rows, params = tiny.ids(4, 9, 30), replace(REPEATING, temperature=temperature, seed=1)
    engine = gs.Engine(model, mode=mode, speculate=near(model) if source == "model" else source, strict=True)
    plain = gs.Engine(model, mode=mode)
    results, expected = engine.generate(rows, params), plain.generate(rows, params)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert results == expected or mode not in ("eager", "replay")
    assert 0 < engine.report.acceptance_rate < 1
    assert "drafts accepted" in str(engine.report)
    assert "speculate_verify" in engine.report.kernels


def test_an_end_in_the_middle_of_accepted_drafts_is_as_in_plain_decoding(model):
    tokenizer, prompt = tiny.tokenizer(), [5, 6, 7]
    output = tiny.alone(model, prompt, Params(12)).token_ids
    engine = gs.Engine(model, tokenizer, speculate=model, verify_rule="all")
    for place in range(2, 11):
        pair = output[place - 1 : place + 1]
        ends = {"stop_token_ids": pair[1:]}, {"stop_sequences": [pair]}, {"stop": tokenizer.decode(pair)}
        for params in (Params(place), *(Params(12, **end) for end in ends)):
            assert engine.generate([prompt], params) == [tiny.alone(model, prompt, params)]
    assert engine.stats.steps <= 2 * 36


def test_it_backs_off_when_drafts_do_not_pay(model):
    engine = gs.Engine(model, speculate=tiny.llama(seed=9, num_hidden_layers=1))
    engine.generate([[5]], Params(400))
    assert 0 < engine.report.drafted < 40


@pytest.mark.parametrize(
    ("variables", "rule"),
    [
        ({}, "target"),
        ({"USE_TARGET_SAMPLING": "1", "USE_TOPK": "1"}, "target"),
        ({"USE_TOPK": "1"}, "top1"),
        ({"USE_TOPK": "0"}, "target"),
        ({"USE_TARGET_SAMPLING": "0"}, "top_p"),
    ],
)
def test_fastdeploy_s_variables_pick_the_rule(model, monkeypatch, variables, rule):
    def tokens(**options):
        engine = gs.Engine(model, speculate="ngram", max_batch_size=1, **options)
        return engine.generate([prompt] * 4, [replace(REPEATING, temperature=1, seed=seed) for seed in range(4)])

    prompt = [5, *tiny.alone(model, [5], REPEATING).token_ids]
    by_rule = {name: tokens(verify_rule=name) for name in ("target", "top1", "top_p")}
    for name, value in variables.items():
        monkeypatch.setenv(f"SPECULATE_VERIFY_{name}", value)
    assert [name for name in by_rule if by_rule[name] == tokens()] == [rule]
    assert tokens(verify_rule="target") == by_rule["target"]


def test_the_one_step_stop_ends_every_request_at_its_first_token(model, monkeypatch):
    monkeypatch.setenv("PREFILL_NODE_ONE_STEP_STOP", "1")
    results = gs.Engine(model, max_prefill_tokens=8).generate(tiny.ids(3, 20), Params(9))
    assert [(len(result.token_ids), result.finish_reason) for result in results] == [(1, "length")] * 2
    monkeypatch.setenv("PREFILL_NODE_ONE_STEP_STOP", "maybe")
    with pytest.raises(ValueError, match="PREFILL_NODE_ONE_STEP_STOP is 'maybe'"):
        gs.Engine(model)


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_after_the_end_of_thinking_only_the_allowed_tokens_follow(model, mode, speculate):
    newline, end = 10, 11
    others = [id_ for id_ in range(tiny.VOCAB) if id_ not in (newline, end)]
    params = Params(200, 50, seed=0, banned_token_ids=others[1:], think_end_id=end, think_newline_id=newline)
    engine = gs.Engine(model, mode=mode, speculate=speculate)
    each = [replace(params, max_new_tokens=24, seed=seed, after_think_ids=others[:1]) for seed in range(60)]
    ended = 0
    for result in engine.generate([[5]] * 60, each):
        tokens = result.token_ids
        first = tokens.index(end)
        if first and tokens[first - 1 : first + 3] == [newline, end, newline, newline]:
            assert tokens[first + 3] == others[0]
            ended += 1
    assert ended > 1


@pytest.mark.parametrize("temperature", [None, 0.5])
@pytest.mark.parametrize("source", ["prompt_lookup_num_tokens", "assistant_model"])
def test_transformers_own_arguments_use_it_under_the_decorator(model, mode, source, temperature):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    inputs = {name: tensor[:1] for name, tensor in tiny.padded([[5, 6, 7, 5, 6], [9] * 7]).items()}
    options = {"return_dict_in_generate": True, "output_scores": True, "repetition_penalty": 0.5, "max_new_tokens": 40}
    options |= {"do_sample": bool(temperature), "temperature": temperature, "no_repeat_ngram_size": 12}
    options |= {"stopping_criteria": [lambda ids, scores: torch.tensor([ids.shape[1] == 38])]}
    torch.manual_seed(0)
    plain = tiny.generate(model, inputs, mode, **options)
    options |= {source: near(model) if source == "assistant_model" else 10, "streamer": Streamer()}
    torch.manual_seed(0)
    with gs.mode(mode) as scope:
        drafted = tiny.generate(model, inputs, mode, **options)
    assert scope.report.accepted > 0
    assert torch.equal(drafted.sequences, plain.sequences)
    assert torch.equal(torch.cat(options["streamer"][:-1], dim=1), plain.sequences)
    torch.testing.assert_close(drafted.scores, plain.scores, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(*(tiny.cache_of(result).layers[0].keys for result in (drafted, plain)))


def test_assisted_generation_takes_one_row_as_stock_s_does(model):
    with gs.mode("eager"), pytest.raises(ValueError, match="batch_size = 1"):
        model.generate(**tiny.prompts(3, 3), prompt_lookup_num_tokens=3, max_new_tokens=3)

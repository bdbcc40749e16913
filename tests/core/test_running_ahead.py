"""On a GPU the next decode step starts before the last is read. No answer may show it."""

from functools import partial

import cores
import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs
from graphswitch.core.core import EngineCore
from graphswitch.core.model_runner import ModelRunner
from graphswitch.core.request import Request, RequestOptions, Settings
from graphswitch.models import read_model
from graphswitch.models.loaded import LoadedModel
from graphswitch.ops import Finish


@pytest.fixture
def ahead(monkeypatch):
    """For each step that was started early, whether it was used."""
    used, take = [], ModelRunner._take_ahead

    def noting(runner, *args):
        was_started, taken = runner._ahead is not None, take(runner, *args)
        used.extend([taken is not None] * was_started)
        return taken

    monkeypatch.setattr(ModelRunner, "_take_ahead", noting)
    return used


def small(cuda):
    return tiny.llama(num_hidden_layers=1).to(cuda.device)


def eventful(model, mode):
    """Requests end, pause, join, are rewritten and are taken out, while each needs a new block every four tokens."""
    decoder, prompts = read_model(model), tiny.ids(3, 6, 2, 5)
    each = [Settings(max_new_tokens=count, temperature=0.8, repetition_penalty=1.3) for count in (19, 4, 9, 4)]
    first, _, paused, late = requests = list(map(Request, prompts, each, range(4)))
    core = EngineCore(cores.cache_for(decoder, block_size=4))
    with gs.mode(mode, strict=True) as scope:
        for request in requests:
            request.bind(LoadedModel(decoder), scope).options.runs_ahead = True
        core.add(requests[:3])
        events = {
            5: lambda: setattr(paused, "pause_at", 0),
            7: lambda: (setattr(paused, "pause_at", 99), core.add([late])),
            16: lambda: first.rewrite(len(first.tokens) - 1, [7]),
        }
        while core.scheduler.requests:
            cores.step(core)
            events.pop(len(first.output), lambda: None)()
    assert (events, core.cache.pool.in_use) == ({}, 0)
    return [request.output for request in requests]


def test_whatever_happens_between_two_steps_the_tokens_are_references(cuda, ahead):
    expected = eventful(model := small(cuda), "reference")
    ahead.clear()
    assert eventful(model, "replay") == expected
    assert sum(ahead) >= 5
    assert False in ahead


def test_an_end_token_ends_a_call_and_the_step_after_it_leaves_nothing_behind(cuda, ahead):
    model, inputs = small(cuda), {"input_ids": tiny.prompts(29)["input_ids"].to(cuda.device)}
    generate = partial(tiny.generate, model, repetition_penalty=9.0)
    expected = generate(inputs, "stock", max_new_tokens=7)
    result = generate(inputs, "replay", eos_token_id=int(expected[0, 33]), return_dict_in_generate=True)
    assert torch.equal(result.sequences, expected[:, :34])
    assert ahead.count(True) == 3
    continued = {"input_ids": result.sequences, "past_key_values": tiny.cache_of(result)}
    assert torch.equal(generate(continued, "replay", max_new_tokens=2), expected)
    assert ahead[3:] == [False]


def test_no_step_starts_early_if_the_callers_code_could_change_the_model_first(cuda, ahead):
    class Flipping(hf.StoppingCriteria):
        def __call__(self, ids, scores):
            model.lm_head.weight.neg_()
            return torch.zeros(1, dtype=torch.bool, device=ids.device)

    model, inputs = small(cuda), {"input_ids": tiny.prompts(3)["input_ids"].to(cuda.device)}
    options = {"stopping_criteria": [Flipping()], "max_new_tokens": 4}
    assert torch.equal(*(tiny.generate(model, inputs, mode, **options) for mode in ("replay", "stock")))
    assert ahead == []


def test_nan_in_a_step_that_ran_ahead_ends_only_its_own_request(cuda, ahead):
    model, prompts = small(cuda), tiny.ids(3, 4)
    with gs.mode("eager"):
        cores.run(read_model(model), plain := [Request(list(ids), Settings(max_new_tokens=6)) for ids in prompts])
    poisoned = plain[0].output[2]
    assert poisoned not in (*plain[1].tokens, *plain[0].tokens[:5])
    model.model.embed_tokens.weight.data[poisoned] = torch.nan
    core = EngineCore(cores.cache_for(decoder := read_model(model)))
    requests = [
        Request(list(ids), Settings(max_new_tokens=6, refuses_nan=True), options=RequestOptions(runs_ahead=True))
        for ids in prompts
    ]
    with gs.mode("replay", strict=True) as scope:
        core.add([request.bind(LoadedModel(decoder), scope) for request in requests])
        while core.scheduler.requests:
            cores.step(core)
    assert [request.output for request in requests] == [[*plain[0].output[:3], -1], plain[1].output]
    assert (requests[0].finish, all(ahead), len(ahead) > 2) == (Finish.NO_VALID_TOKEN, True, True)

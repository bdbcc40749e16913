"""A request gets one model's answer or an error, and no cached prefix outlives the weights that filled it."""

import copy
import shutil
from contextlib import contextmanager

import pytest
import tiny
import torch
from numpy_model import NumpyLlama

import graphswitch as gs
from graphswitch.core.core import EngineCore
from graphswitch.engine import by_name

[PROMPT], PARAMS = tiny.ids(40), gs.SamplingParams(12, logprobs=True)
SMALL_STEPS = {"block_size": 4, "max_prefill_tokens": 8}


def load(model, other):
    model.load_state_dict(other.state_dict())


def copy_data(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)


def one_value(model, other):
    model.model.layers[0].self_attn.v_proj.weight.data[9, 9] = other.model.layers[0].self_attn.v_proj.weight[9, 9]


@contextmanager
def before_steps(actions):
    """As if another thread had acted just before each of these steps."""

    def step(core):
        actions.get(core.scheduler.counts["steps"], lambda: None)()
        return real(core)

    real = EngineCore.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EngineCore, "step", step)
        yield


def answer(engine):
    return engine.generate([PROMPT], PARAMS)[0]


@pytest.mark.parametrize("name", ["Llama", "Olmo"])
@pytest.mark.parametrize("write", [load, copy_data, one_value])
def test_a_write_during_an_answer_fails_it_and_leaves_no_prefix(name, write):
    model, other = tiny.model(name), tiny.model(name, seed=1)
    original, engine = copy.deepcopy(model), gs.Engine(model, **SMALL_STEPS)
    with before_steps({7: lambda: write(model, other)}), pytest.raises(RuntimeError, match="weights were changed"):
        answer(engine)
    write(model, original)
    assert answer(engine) == answer(gs.Engine(original, **SMALL_STEPS)) and engine.stats.reused_tokens == 0


@pytest.mark.parametrize("write", [load, copy_data])
def test_a_write_that_is_undone_is_noticed_too(model, write):
    original, other = copy.deepcopy(model), tiny.llama(seed=1)
    swaps = {7: lambda: write(model, other), 8: lambda: write(model, original)}
    with before_steps(swaps), pytest.raises(RuntimeError, match="weights were changed"):
        answer(gs.Engine(model, **SMALL_STEPS))


def test_a_model_s_own_code_is_not_mixed_with_replaced_parameters():
    model = tiny.model("Olmo")
    weight = model.model.layers[0].mlp.up_proj.weight
    with before_steps({3: lambda: setattr(weight, "data", -weight.data)}), pytest.raises(RuntimeError, match="changed"):
        answer(gs.Engine(model))


@pytest.mark.parametrize("write", [load, copy_data])
def test_requests_that_have_given_nothing_start_again_on_the_new_weights(model, write):
    other, prompts = tiny.llama(seed=1), tiny.ids(40, 9, 30)
    params = gs.SamplingParams(5, prompt_logprobs=True, hidden_states=True)
    with before_steps({2: lambda: write(model, other)}):
        results = gs.Engine(model, max_batch_size=1, **SMALL_STEPS).generate(prompts, params)
    expected = gs.Engine(other).generate(prompts, params)
    assert results == expected and torch.equal(results[0].hidden_states, expected[0].hidden_states)


def test_under_the_decorator_a_passing_write_leaves_no_prefix(model):
    original, other, inputs = copy.deepcopy(model), tiny.llama(seed=1), tiny.prompts(70)
    with before_steps({0: lambda: copy_data(model, other)}):
        tiny.generate(model, inputs)
    copy_data(model, original)
    assert torch.equal(tiny.logits(model, inputs), tiny.logits(original, inputs))


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"speculate": "model"}], ids=str)
@pytest.mark.parametrize("name", ["Llama", "Olmo"])
def test_an_engine_keeps_its_model_when_the_files_are_written_over(tmp_path, monkeypatch, name, options):
    monkeypatch.chdir(tmp_path)
    tiny.model(name).save_pretrained("model"), tiny.model(name, seed=1).save_pretrained("newer")
    if "speculate" in options:
        tiny.llama().save_pretrained(options := "drafter")
        options = {"speculate": options}
    engine = gs.Engine("model", prefix_cache=False, **options)
    expected = answer(engine)
    for folder in {"model", options.get("speculate", "model")}:
        shutil.copyfile("newer/model.safetensors", f"{folder}/model.safetensors")
    assert answer(engine) == expected
    assert str(tmp_path) not in open("/proc/self/maps").read()  # noqa: PTH123, SIM115


def test_files_that_change_while_they_load_are_refused(tmp_path, model, monkeypatch):
    def load_model(*args, **kwargs):
        loaded = real(*args, **kwargs)
        tiny.llama(seed=1).save_pretrained(tmp_path)
        return loaded

    model.save_pretrained(tmp_path)
    real = by_name.load_model
    monkeypatch.setattr(by_name, "load_model", load_model)
    with pytest.raises(ValueError, match="its files changed meanwhile"):
        gs.Engine(tmp_path)


@pytest.mark.parametrize("is_versioned", [False, True])
def test_a_foreign_model_reuses_prefixes_only_within_one_version_of_its_weights(is_versioned):
    def foreign(seed):
        model = tiny.llama(seed=seed)
        return NumpyLlama({name: each.numpy() for name, each in model.state_dict().items()}, model.config.to_dict())

    model, other = foreign(0), foreign(1)
    model.weights_version = 0 if is_versioned else None
    engine = gs.Engine(model)
    assert [answer(engine).cached_tokens for _ in range(2)] == [0, 32 if is_versioned else 0]
    model.weights, model.weights_version = other.weights, 1 if is_versioned else None
    assert answer(engine) == answer(gs.Engine(other))

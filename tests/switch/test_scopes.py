import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from transformers import GenerationMixin, PreTrainedModel

import graphswitch as gs

VARIABLE = "DYNAMIC_INFERENCE_MODE"


def in_thread(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **kwargs).result()


def is_patched():
    return "__call__" in vars(PreTrainedModel)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(word, "eager") for word in ("1", "true", "T", " Yes ", "y", "EAGER")]
    + [(word, "auto") for word in ("", "  ", "Auto")]
    + [(" Reference\n", "reference"), ("stock", "stock")],
)
def test_the_variable_picks_the_mode(monkeypatch, value, expected):
    monkeypatch.setenv(VARIABLE, value)
    assert gs.current_mode() is None
    with gs.mode():
        assert gs.current_mode() == expected


@pytest.mark.parametrize("value", ["off", "on", "2", "eagre"])
def test_a_bad_variable_is_an_error_that_lists_the_values(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=f"{VARIABLE} is '{value}'.*reference.*true"), gs.mode():
        pass
    assert not is_patched()


def test_a_misspelt_mode_is_refused_where_it_is_written():
    for attempt in (lambda: gs.mode("eagre"), lambda: gs.inference(mode="eagre"), lambda: gs.enable("eagre")):
        with pytest.raises(ValueError, match=r"unknown mode 'eagre'; use one of auto, eager"):
            attempt()
    with pytest.raises(TypeError, match="not True"):
        gs.mode(True)
    with pytest.raises(TypeError, match="mode="):
        gs.inference("eager")


def test_a_name_beats_the_enclosing_scope_which_beats_the_variable(monkeypatch):
    monkeypatch.setenv(VARIABLE, "stock")
    with gs.mode("reference"):
        with gs.mode():
            assert gs.current_mode() == "reference"
        with gs.mode("eager"):
            assert gs.current_mode() == "eager"
        assert gs.current_mode() == "reference"
        assert is_patched()


def test_an_error_inside_a_scope_restores_the_originals():
    original = vars(GenerationMixin)["generate"]
    with pytest.raises(KeyError), gs.mode():
        assert vars(GenerationMixin)["generate"] is not original
        raise KeyError
    assert vars(GenerationMixin)["generate"] is original


def test_scopes_may_close_out_of_order():
    outer, inner = gs.mode("reference"), gs.mode("eager")
    outer.__enter__(), inner.__enter__()
    outer.__exit__(None, None, None)
    assert gs.current_mode() == "eager"
    inner.__exit__(None, None, None)
    assert gs.current_mode() is None
    assert not is_patched()


def test_another_librarys_patch_is_not_undone():
    original = vars(GenerationMixin)["_beam_search"]
    try:
        with gs.mode():
            GenerationMixin._beam_search = theirs = lambda *args, **kwargs: None
        assert GenerationMixin._beam_search is theirs
    finally:
        GenerationMixin._beam_search = original


def test_other_threads_are_unaffected(model):
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()
        with gs.mode() as scope:
            assert in_thread(gs.current_mode) is None
            other.submit(lambda: model.generate(**tiny.prompts(3), max_new_tokens=2)).result()
    assert scope.report.accelerated == 0
    assert "Nothing was switched" in str(scope.report)


def test_a_thread_given_model_generate_runs_in_the_scope_even_after_it_closes(model):
    with gs.mode() as scope:
        thread = threading.Thread(target=model.generate, kwargs=tiny.prompts(3) | {"max_new_tokens": 2})
    thread.start()
    thread.join()
    assert scope.report.accelerated == 1
    assert not is_patched()


def test_a_scope_at_call_time_beats_the_carried_one(model):
    with gs.mode("eager") as outer:
        generate = gs.inference(mode="reference")(model.generate)
        in_thread(generate, **tiny.prompts(3), max_new_tokens=2)
    assert outer.report.kernels == {}


def test_generate_follows_the_scope_of_the_call_not_of_the_lookup(model):
    early = model.generate
    with gs.mode() as scope:
        early(**tiny.prompts(3), max_new_tokens=2)
        late = model.generate
        assert inspect.signature(late) == inspect.signature(early)
    late(**tiny.prompts(3), max_new_tokens=2)
    assert scope.report.accelerated == 1


def test_enable_sets_a_default_for_threads_without_a_scope(model):
    gs.enable("reference")
    scope = gs.enable("eager")
    try:
        assert in_thread(gs.current_mode) == "eager"
        in_thread(lambda: model.generate(**tiny.prompts(3), max_new_tokens=2))
        with gs.mode("stock"):
            assert gs.current_mode() == "stock"
    finally:
        gs.disable()
    gs.disable()
    assert scope.report.accelerated == 1
    assert in_thread(gs.current_mode) is None


def test_four_threads_making_their_first_call_together_match_a_serial_run(mode):
    model, start = tiny.llama(), threading.Barrier(4)
    inputs = [tiny.prompts(5 + 30 * i, seed=i) for i in range(4)]

    def call(prompt):
        start.wait()
        return tiny.generate(model, prompt, mode, max_new_tokens=40)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(call, inputs))
    for prompt, result in zip(inputs, together, strict=True):
        assert torch.equal(result, tiny.generate(tiny.llama(), prompt, mode, max_new_tokens=40))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_in_a_scope_is_independent(model, duplicate):
    inputs = tiny.prompts(5)
    with gs.mode():
        before = tiny.logits(model, inputs)
        twin = duplicate(model)
        twin.lm_head.weight.data *= 2
        assert torch.equal(tiny.logits(model, inputs), before)
        assert torch.equal(tiny.logits(twin, inputs), 2 * before)


def test_the_model_is_left_as_it_was_and_can_be_freed(mode):
    model = tiny.llama()
    attributes, weights = set(vars(model)), copy.deepcopy(model.state_dict())
    tiny.generate(model, tiny.prompts(5), mode)
    assert set(vars(model)) == attributes
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


def test_inner_scopes_count_in_outer_ones_and_the_report_names_each_kernel(model):
    with gs.mode() as outer:
        tiny.generate(model, tiny.prompts(3), "eager")
        tiny.generate(model, tiny.prompts(3), "reference")
    report = outer.report
    assert (report.accelerated, report.fallbacks, report.compiles, report.captures) == (2, [], 0, 0)
    assert report.kernels["embedding"] == {gs.ops.embedding.kernels[0].name: 8, "definition": 8}
    assert any("paged_attention" in line and "cpu/" in line for line in str(report).splitlines())


def test_generating_in_a_forked_child_does_not_hang(python):
    output = python("""
        import os, signal, threading, tiny, torch, graphswitch as gs
        from transformers import PreTrainedModel

        model, inputs = tiny.llama(hidden_size=256), tiny.prompts(200)
        expected = tiny.generate(model, inputs)
        elsewhere = threading.Thread(target=gs.mode().__enter__)
        elsewhere.start(), elsewhere.join()
        if os.fork() == 0:
            signal.alarm(60)
            same = torch.equal(tiny.generate(model, inputs), expected)
            print(same, "__call__" in vars(PreTrainedModel), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert output.split() == ["True", "False"]

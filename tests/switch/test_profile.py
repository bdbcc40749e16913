"""Where the time went: in the report, in torch's profiler, and as a notebook shows it."""

import asyncio
import gc
import time
import weakref
from types import SimpleNamespace

import pytest
import tiny
import torch

import graphswitch as gs
from graphswitch.graphs.watch import Watch
from graphswitch.switch import scopes

INPUTS, OPS = tiny.prompts(5), {"linear", "paged_attention", "rms_norm", "sample_tokens"}


def generate(model, tokens=8):
    return model.generate(**INPUTS, max_new_tokens=tokens, eos_token_id=None)


@pytest.fixture(autouse=True)
def a_known_bandwidth(monkeypatch):
    monkeypatch.setattr(scopes, "read_bandwidth", lambda device: 2e9)


@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_the_profiler_has_each_call_of_a_kernel_even_in_a_replay(model, mode):
    with gs.mode(mode):
        expected = generate(model)
    with gs.mode(mode) as scope, torch.profiler.profile() as profile:
        assert torch.equal(generate(model), expected)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert scope.report.captures == 0 and scope.report.op_seconds == {}
    assert all(counts[f"graphswitch::{op}"] >= sum(scope.report.kernels[op].values()) for op in OPS)


def test_the_profiler_has_the_kernels_of_a_module_of_your_own():
    module, x = torch.nn.Linear(256, 256), torch.randn(1, 256)
    with gs.mode("eager") as scope, torch.no_grad(), torch.profiler.profile() as profile:
        module(x)
    assert scope.report.kernels["linear"] and "graphswitch::linear" in {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("mode", ["auto", "eager", "replay"])
def test_the_report_times_each_op_and_changes_no_bit(model, mode):
    with gs.mode(mode, profile=True) as outer, gs.mode() as inner:
        start, logits = time.perf_counter(), tiny.logits(model, INPUTS, mode)
        elapsed = time.perf_counter() - start
    seconds = outer.report.op_seconds
    assert seconds.keys() >= OPS and 0 < sum(seconds.values()) < elapsed
    assert list(seconds.values()) == sorted(seconds.values(), reverse=True)
    assert (inner.report.op_seconds, inner.report.bandwidth_share) == ({}, None)
    assert torch.equal(logits, tiny.logits(model, INPUTS, "eager"))
    assert "| share" in str(outer.report) and "of the memory's 2.0" in str(outer.report)


def test_the_bandwidth_counts_the_weights_and_the_cache_of_each_decode_step(model):
    with gs.mode("replay", profile=True) as scope:
        generate(model, 4)
    config, report = model.config, scope.report
    matrices = sum(each.nbytes for each in (*model.model.layers.parameters(), model.lm_head.weight) if each.ndim > 1)
    each_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    read = report.bandwidth_share * 2e9 * 3 / report.tokens_per_second
    assert read == pytest.approx(3 * matrices + (5 + 6 + 7) * each_token, rel=0.01)


def test_an_engines_steps_count_in_the_scope_that_asked(model):
    with gs.Engine(model) as engine, gs.mode(profile=True) as scope:
        engine.generate(tiny.ids(5, 3), gs.SamplingParams(6, ignore_eos=True))
    assert scope.report.op_seconds.keys() >= OPS and scope.report.bandwidth_share > 0


def test_a_decorated_function_has_its_latest_calls_report(model):
    def pieces(tokens):
        yield generate(model, tokens)

    async def later(tokens):
        return generate(model, tokens)

    plain = gs.inference(mode="eager")(lambda tokens: generate(model, tokens))
    assert plain.report.accelerated == 0
    for function, finish in (
        (plain, len),
        (torch.no_grad()(gs.inference(lambda tokens: generate(model, tokens))), len),
        (gs.inference(pieces), list),
        (gs.inference(lambda tokens: pieces(tokens)), list),
        (gs.inference(later), asyncio.run),
    ):
        for tokens in (3, 2):
            finish(function(tokens))
            assert (function.report.accelerated, function.report.new_tokens) == (1, tokens)
    wrapped = gs.inference(model)
    generate(wrapped, 5)
    assert wrapped.report.new_tokens == 5 and not hasattr(model, "report")


def test_a_new_report_is_no_change_to_a_capture_that_reaches_the_function():
    function = gs.inference(lambda: None)
    watch, before = Watch([function]), function.report
    function()
    assert function.report is not before and watch.holds()


def test_a_report_keeps_no_model_alive():
    gc.disable()
    try:
        module = torch.nn.Linear(2, 2)
        function, alive = gs.inference(module.forward), weakref.ref(module.weight)
        report = function.report
        del module, function
        assert alive() is None and report.accelerated == 0
    finally:
        gc.enable()


def test_a_notebook_shows_what_has_run(model):
    def shown(value):
        value._repr_pretty_(SimpleNamespace(text=(lines := []).append), False)
        return "".join(lines)

    with gs.Engine(model, mode="eager") as engine, gs.mode("eager", strict=True) as scope:
        engine.generate(tiny.ids(5), gs.SamplingParams(2))
        assert repr(engine).startswith("<Engine of LlamaForCausalLM in eager: 0 running")
    assert repr(engine) == "<closed Engine of LlamaForCausalLM>"
    assert repr(scope).startswith("<closed Scope mode eager: 1 accelerated") and "strict=True" in repr(scope)
    assert all("paged_attention" in shown(each) for each in (engine, scope, scope.report))

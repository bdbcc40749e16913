"""What is compiled, how often, and what happens when it cannot be."""

import pytest
import tiny
import torch

import graphswitch as gs
from graphswitch import ops


@pytest.mark.parametrize("mode", ["replay", pytest.param("graph", marks=pytest.mark.long)])
def test_a_second_sweep_compiles_and_captures_nothing(model, mode):
    def sweep():
        with gs.mode() as scope:
            for length in range(1, 41):
                sampling = {"do_sample": True, "temperature": length / 20, "top_p": 0.9} if length % 4 else {}
                tiny.generate(model, tiny.prompts(*[length] * (1 + length % 3)), mode, max_new_tokens=3, **sampling)
        return scope.report.compiles, scope.report.captures

    assert sweep()[1] == 3  # one for each bucket of rows
    assert sweep() == (0, 0)


def test_one_compile_serves_every_length_batch_and_caller():
    model = tiny.llama(rms_norm_eps=0.001)  # which no other test has compiled
    with gs.mode() as first:
        tiny.generate(model, tiny.prompts(1), "graph")
    assert 0 < first.report.compiles <= 3  # the embedding, a layer and the output layer
    threads = torch.get_num_threads()
    with gs.mode() as later:
        for lengths in [(2,), (64,), (600, 1), (3, 3, 3), range(1, 18), (2000, 2000, 2000)]:
            tiny.generate(model, tiny.prompts(*lengths), "graph", max_new_tokens=2)
        with torch.inference_mode():
            tiny.generate(model, tiny.prompts(4), "graph")
        try:
            torch.set_num_threads(1)
            tiny.generate(model.requires_grad_(False), tiny.prompts(4), "graph")
        finally:
            torch.set_num_threads(threads)
        tiny.generate(tiny.llama(seed=1, rms_norm_eps=0.001, num_hidden_layers=3), tiny.prompts(4), "graph")
    assert later.report.compiles == 0


@torch._dynamo.config.patch(recompile_limit=2)
def test_more_models_than_dynamo_s_limit_all_run_compiled_and_show_progress(capfd):
    for width in range(3):
        model, inputs = tiny.llama(intermediate_size=8 + width), tiny.prompts(5)
        with gs.mode() as scope:
            logits = tiny.logits(model, inputs, "graph")
        assert scope.report.compiles > 0
        assert scope.report.kernels["gated_activation"] == {"inductor": 16}
        torch.testing.assert_close(logits, tiny.logits(model, inputs, "eager"))
    output, errors = capfd.readouterr()
    assert output == ""
    assert "compiling the decoder layer" in errors


@pytest.mark.parametrize("mode", ["replay", "graph"])
def test_after_a_warm_up_no_request_compiles_or_captures(mode):
    model = tiny.llama(intermediate_size=32)
    report = gs.warm_up(model, mode, max_batch_size=5, max_length=1100)
    assert (report.compiles > 0, report.captures > 0, report.fallbacks) == (mode == "graph", True, [])
    with gs.mode() as scope:
        for lengths in [(1,), (125, 3), (1092,) * 5, (250, 9, 510)]:
            inputs = tiny.prompts(*lengths)
            assert torch.equal(tiny.generate(model, inputs, mode), tiny.generate(model, inputs, "eager"))
            tiny.generate(model, inputs, mode, do_sample=True, eos_token_id=[5, 6, 7], min_new_tokens=2)
            tiny.generate(model, inputs, mode, no_repeat_ngram_size=2)
    assert (scope.report.compiles, scope.report.captures) == (0, 0)


def test_a_warm_up_refuses_bad_input_and_reports_a_model_that_cannot_run(model):
    with pytest.raises(ValueError, match="max_batch_size must be an integer from 1 to 64, but is 0"):
        gs.warm_up(model, max_batch_size=0)
    with pytest.raises(TypeError, match="a loaded model"):
        gs.warm_up("gpt2")
    with pytest.warns(gs.FallbackWarning, match="float64"):
        assert gs.warm_up(model.double(), "replay").captures == 0


def test_a_directly_called_op_runs_its_compiled_definition():
    @gs.op
    def soft_cap(x, cap):
        return torch.tanh(x / cap) * cap

    soft_cap.kernel(name="zeros")(lambda x, cap: torch.zeros_like(x))
    weight = torch.randn(24)
    with gs.mode("graph", strict=True) as scope:
        for x in (torch.randn(1, 48)[:, :24], torch.randn(5, 24), torch.randn(24, 9).T, torch.randn(0, 24)):
            torch.testing.assert_close(ops.rms_norm(x, weight, 0.25), ops.rms_norm.definition(x, weight, 0.25))
        assert scope.report.compiles == 1
        for cap in (1.0, 2.0, 3.0):
            torch.testing.assert_close(soft_cap(weight, cap), soft_cap.definition(weight, cap))
    assert scope.report.kernels["rms_norm"] == {"inductor": 4}
    assert "zeros" not in scope.report.kernels["soft_cap"]


@pytest.mark.parametrize("mode", ["eager", "graph", "replay", "stock"])
def test_ops_work_inside_a_users_own_compile(mode):
    def block(x, residual, matrix, weight):
        y = ops.linear(ops.rms_norm(x, weight, 1e-6, residual), [ops.Dense(matrix)])
        return ops.gated_activation(y, kind="silu") + 1

    x, matrix, weight = torch.randn(3, 8), torch.randn(12, 8), torch.randn(8)
    ours, theirs = torch.ones(3, 8), torch.ones(3, 8)
    with gs.mode(mode, strict=True) as scope:
        result = torch.compile(block, fullgraph=True)(x, ours, matrix, weight)
    torch.testing.assert_close((result, ours), (block(x, theirs, matrix, weight), theirs))
    if mode != "stock":
        assert scope.report.kernels == {"linear": {ops.linear.kernels[0].name: 1}}


def test_after_torch_forgets_its_compiles_one_again_serves_every_size(model):
    tiny.generate(model, tiny.prompts(5), "graph")
    torch.compiler.reset()
    with gs.mode() as scope:
        for length in range(1, 12):
            tiny.generate(model, tiny.prompts(length), "graph", max_new_tokens=1)
    assert scope.report.compiles == 3


def test_where_torch_compile_is_disabled_graph_says_so_and_works_afterwards(model):
    inputs = tiny.prompts(5)
    with torch.compiler.set_stance("force_eager"), gs.mode("graph"), pytest.warns(gs.FallbackWarning, match="disabled"):
        result = model.generate(**inputs, max_new_tokens=8)
    assert torch.equal(result, tiny.generate(model, inputs, "graph"))


def test_without_a_compiler_graph_says_so_and_runs_as_replay(monkeypatch):
    model, inputs = tiny.llama(intermediate_size=40), tiny.prompts(5)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with gs.mode("graph") as scope, pytest.warns(gs.FallbackWarning, match=r"no C\+\+ compiler.*as in replay") as seen:
        result = model.generate(**inputs, max_new_tokens=8)
    assert (len(seen), scope.report.compiles, scope.report.captures) == (1, 0, 1)
    assert torch.equal(result, tiny.generate(model, inputs))
    with pytest.raises(gs.FallbackError, match="compiler"):
        tiny.generate(model, inputs, "graph")

"""Private names that a later torch might move. Each goes in a forked child, before graphswitch is first used."""

import importlib
import multiprocessing
import pkgutil
import sys
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs


@contextmanager
def removed(*paths):
    """Each path is "module:attribute", or a whole module."""
    with pytest.MonkeyPatch.context() as patch:
        for path in paths:
            if ":" in path:
                owner, _, name = path.replace(":", ".").rpartition(".")
                patch.delattr(pkgutil.resolve_name(owner), name)
            else:
                patch.setitem(sys.modules, path, None)
        yield


def import_without(*paths):
    """torch's own code gets the names back, as it would have them if they had moved."""
    with removed(*paths):
        importlib.import_module("graphswitch.ops.runtime.torch_internals")
    return f"torch {torch.__version__} lacks or has changed its {paths[0].replace(':', '.')}"


def generate(model):
    return model.generate(**tiny.prompts(4, 6), max_new_tokens=4)


def report_of(mode, model, expected):
    with warnings.catch_warnings(action="ignore", category=gs.FallbackWarning), gs.mode(mode) as scope:
        assert torch.equal(generate(model), expected)
    return scope.report


def run_own_code():
    importlib.import_module("graphswitch.models.inspection.registry").DESCRIPTIONS.clear()


def check_ops_and_captures(mode, reason):
    x, weight = torch.randn(2, 8), torch.randn(8)
    expected = gs.ops.rms_norm(x, weight, 1e-6)
    captured = gs.capture(lambda x: gs.ops.rms_norm(x, weight, 1e-6))
    with pytest.warns(gs.FallbackWarning) as caught, gs.mode(mode), torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(captured(x), expected)
            torch.testing.assert_close(gs.ops.rms_norm(x, weight, 1e-6), expected)
    assert all(reason in str(warning.message) for warning in caught)


def models_run_on_stock(path, model, expected):
    reason = import_without(path)
    report = report_of("replay", model, expected)
    assert (report.kernels, [reason in each for each in report.fallbacks]) == ({}, [True])
    with torch.no_grad(), pytest.warns(gs.FallbackWarning) as caught:
        assert torch.equal(gs.inference(model)(expected).logits, model(expected).logits)
    assert reason in str(caught[0].message)
    with pytest.raises(ValueError) as raised:
        gs.Engine(model)
    assert reason in str(raised.value)
    check_ops_and_captures("replay", reason)
    check_ops_and_captures("graph", reason)


def only_a_model_s_own_code_runs_on_stock(path, model, expected):
    reason = import_without(path)
    report = report_of("replay", model, expected)
    assert (report.ways, report.fallbacks) == ({"decoder": 1}, [])
    run_own_code()
    report = report_of("replay", model, expected)
    assert (report.kernels, [reason in each for each in report.fallbacks]) == ({}, [True])
    with pytest.raises(ValueError) as raised:
        gs.Engine(model)
    assert reason in str(raised.value)


def steps_run_op_by_op(path, model, expected):
    reason = import_without(path)
    report = report_of("replay", model, expected)
    assert (report.ways, report.captures, [reason in each for each in report.fallbacks]) == ({"decoder": 1}, 0, [True])
    check_ops_and_captures("replay", reason)
    run_own_code()
    report = report_of("replay", model, expected)
    assert report.ways == {"swapped": 1}
    assert any(reason in each for each in report.reasons)


def graph_runs_as_replay(path, model, expected):
    reason = import_without(path)
    with removed(path):
        report = report_of("graph", model, expected)
        check_ops_and_captures("graph", reason)
    assert (report.ways, report.compiles, [reason in each for each in report.fallbacks]) == ({"decoder": 1}, 0, [True])


def public_names_take_over(paths, model, expected):
    import_without(*paths.split())
    internals = sys.modules["graphswitch.ops.runtime.torch_internals"]
    with removed("torch._dynamo:OptimizedModule"):
        found = internals.compiled_module_class()
    assert found is torch._dynamo.OptimizedModule
    for way in ("decoder", "traced"):
        report = report_of("replay", model, expected)
        assert (report.ways, report.fallbacks) == ({way: 1}, [])
        run_own_code()
    with gs.mode(), torch.autocast("cpu"), pytest.warns(gs.FallbackWarning, match="autocast is enabled"):
        gs.ops.rms_norm(torch.ones(2, 8), torch.ones(8), 1e-6)


CASES = {
    "torch.utils._pytree": models_run_on_stock,
    "torch._C:_get_tracing_state": models_run_on_stock,
    "torch.nn.modules.module:_global_forward_hooks": models_run_on_stock,
    "torch._C:DispatchKeySet": only_a_model_s_own_code_runs_on_stock,
    "torch.utils._python_dispatch:TorchDispatchMode": steps_run_op_by_op,
    "torch._dynamo.exc:TorchDynamoException": graph_runs_as_replay,
    "torch._guards:TracingContext": graph_runs_as_replay,
    "torch._C:_is_any_autocast_enabled torch._C:_is_alias_of torch._C:_InferenceMode torch._C:_nn": (
        public_names_take_over
    ),
}


def main():
    """Prints each case that passes."""
    torch.set_num_threads(1)
    for name in ("AutoTokenizer", "AutoProcessor"):  # slow to import, so not left to each child
        getattr(hf, name)
    importlib.import_module("torch._inductor.compile_fx")
    model = tiny.llama()
    expected = generate(model)
    assert "graphswitch.ops" not in sys.modules
    for path, case in CASES.items():
        child = multiprocessing.get_context("fork").Process(target=partial(case, path, model, expected))
        child.start()
        child.join()
        assert child.exitcode == 0, path
        print(path, flush=True)

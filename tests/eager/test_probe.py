"""A GPU that our kernels cannot run on gets one reason and its remedy."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import tiny
import torch
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.checkpoints import loading
from graphswitch.cli import app
from graphswitch.eager.cuda import probe
from graphswitch.models.inspection import reading


def refusing(error):
    def launch(*_):
        raise error

    return launch


def cupy_for(version):
    return SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(runtimeGetVersion=lambda: version)))


@pytest.fixture
def probed(cuda, monkeypatch):
    """Every device that is asked about is the test's, and nothing is known of it yet."""
    if cuda.device.type == "cpu":
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(probe, "find_spec", lambda name: sys.modules[name])
        monkeypatch.setitem(sys.modules, "cupy", cupy_for(13020))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    for module in (reading, loading, probe):
        monkeypatch.setattr(module, "problem_with", lambda _, ask=probe.problem_with: ask(cuda.device))
    for cached in (probe._probe, loading._is_usable):
        cached.cache_clear()
    yield cuda.device
    probe._probe.cache_clear()


def test_a_sound_gpu_has_no_problem(probed):
    assert probe.problem_with(probed) is None


_TRITON, _CUPY = "graphswitch.eager.triton.activations.activation", "graphswitch.eager.cupy.packing.last_tokens"
FAULTS = {
    "ROCm": lambda patch: patch.setattr(torch.version, "hip", "7.0"),
    "8.0 or more, and this Tesla T4 has 7.5": lambda patch: patch.setattr(
        torch.cuda, "get_device_capability", lambda device: (7, 5)
    ),
    "for CUDA 12, and torch for CUDA 13.*install cupy-cuda13x": lambda patch: patch.setitem(
        sys.modules, "cupy", cupy_for(12090)
    ),
    "Python.h.*python3-dev": lambda patch: patch.setattr(_TRITON, refusing(RuntimeError("cc\nno Python.h"))),
    "CuPy cannot run.*result is wrong": lambda patch: patch.setattr(_CUPY, lambda x, starts: x[:1]),
    r"need cupy; install graphswitch\[cuda\]": lambda patch: patch.setitem(sys.modules, "cupy", None),
}


@pytest.mark.parametrize("cuda", ["emulated"], indirect=True)
@pytest.mark.parametrize("reason", FAULTS)
def test_with_a_fault_the_whole_model_runs_on_stock_with_one_warning(probed, monkeypatch, reason):
    model, inputs, check = tiny.llama(), tiny.prompts(4), reading.check_kernels_exist
    for module in ("models.inspection.reading", "switch.ways"):
        monkeypatch.setattr(
            f"graphswitch.{module}.check_kernels_exist", lambda dtype, _: check(dtype, torch.device("cuda"))
        )
    FAULTS[reason](monkeypatch)
    with gs.mode("replay") as scope, pytest.warns(gs.FallbackWarning, match=reason) as caught:
        tokens = model.generate(**inputs, max_new_tokens=4)
    assert torch.equal(tokens, tiny.generate(model, inputs, "stock", max_new_tokens=4))
    assert (len(caught), scope.report.accelerated, scope.report.kernels) == (1, 0, {})


@pytest.mark.parametrize("cuda", ["emulated"], indirect=True)
def test_a_shortage_is_not_held_against_the_gpu(probed):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(_TRITON, refusing(torch.OutOfMemoryError()))
        probe.problem_with(probed)
    assert probe.problem_with(probed) is None


@pytest.mark.parametrize("cuda", ["emulated"], indirect=True)
def test_the_cpu_is_not_chosen_in_silence_and_doctor_says_why(probed, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (loading.chosen_device("cpu"), caught) == ("cpu", [])
        assert [loading.chosen_device(None) for _ in range(2)] == ["cpu", "cpu"]
    assert ["on the CPU and not the GPU, because the CUDA kernels need cupy" in str(w.message) for w in caught] == [
        True
    ]
    assert "cuda:0: Tesla T4 (the CUDA kernels need cupy" in CliRunner().invoke(app, ["doctor"]).stdout

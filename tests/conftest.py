import os
import subprocess
import sys
import textwrap
from pathlib import Path

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which transformers may do

import emulation
import tiny
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationMixin, PreTrainedModel

import graphswitch as gs
from graphswitch.eager.cpu import select_instruction_set
from graphswitch.models.inspection.registry import DESCRIPTIONS

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """In pyproject.toml, this would import graphswitch before the variable above is set."""
    config.addinivalue_line("filterwarnings", "error::graphswitch.FallbackWarning")


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, default=150, help="Hypothesis cases for each kernel")
    parser.addoption("--seed", type=int, default=0, help="which cases are drawn")
    parser.addoption("--seconds", type=float, default=600, help="how long the soak lasts")


@pytest.fixture(autouse=True)
def no_trace(monkeypatch):
    """Every test starts from the defaults, and must leave transformers' classes as it found them."""
    monkeypatch.delenv("DYNAMIC_INFERENCE_MODE", raising=False)
    before = [dict(vars(owner)) for owner in (GenerationMixin, PreTrainedModel)]
    yield
    monkeypatch.undo()
    select_instruction_set()
    assert gs.current_mode() is None
    assert [dict(vars(owner)) for owner in (GenerationMixin, PreTrainedModel)] == before


@pytest.fixture
def model():
    return tiny.llama()


@pytest.fixture
def undescribed(monkeypatch):
    """Small models with soft caps, sinks and a recurrent state, for tests of a model's own code."""
    for name in ("Gemma2", "GptOss", "Lfm2"):
        monkeypatch.delitem(DESCRIPTIONS, f"{name}ForCausalLM")


@pytest.fixture(params=tiny.SWITCHED)
def mode(request):
    return request.param


@pytest.fixture(params=[pytest.param(5, id="fifth"), pytest.param(1, id="whole", marks=pytest.mark.long)])
def share(request):
    """Scales a number of drawn cases: `make test` takes a fifth of them, and `make test-long` all."""
    return lambda cases: -(-cases // request.param)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.cuda)])
def cuda(request, monkeypatch):
    """A GPU or an imitation of one: its `device`, and all the CUDA `graphs` that are made."""
    if torch.cuda.is_available() != (request.param == "gpu"):
        pytest.skip("there is no CUDA GPU" if request.param == "gpu" else "Triton is set to compile for the GPU")
    return emulation.streams.spy(monkeypatch) if request.param == "gpu" else emulation.install(monkeypatch)


@pytest.fixture(scope="session")
def smol():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name, padding_side="left")


@pytest.fixture
def python(tmp_path):
    """Runs a script in a fresh interpreter, outside the checkout, and returns what it printed."""

    def run(script, **variables):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | variables
        environment.pop("OMP_NUM_THREADS", None)  # these scripts test threads and forks
        done = subprocess.run(
            [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run

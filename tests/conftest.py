import pytest
from transformers import GenerationMixin, PreTrainedModel

import graphswitch as gs


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, default=60, help="Hypothesis cases for each kernel")
    parser.addoption("--seed", type=int, default=0, help="which cases are drawn")


@pytest.fixture(autouse=True)
def no_trace(monkeypatch):
    """Every test starts from the defaults, and must leave transformers' classes as it found them."""
    monkeypatch.delenv("DYNAMIC_INFERENCE_MODE", raising=False)
    before = [dict(vars(owner)) for owner in (GenerationMixin, PreTrainedModel)]
    yield
    monkeypatch.undo()
    assert gs.current_mode() is None
    assert [dict(vars(owner)) for owner in (GenerationMixin, PreTrainedModel)] == before

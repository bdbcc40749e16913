"""The stand-ins add nothing that a caller could notice, and say when they are bypassed."""

import inspect
import warnings

import pytest
import transformers as hf

import graphswitch as gs


def test_a_warning_from_generate_names_the_callers_line(model, monkeypatch):
    def generate(self):
        warnings.warn("deprecated", FutureWarning, stacklevel=2)

    monkeypatch.setattr(hf.GenerationMixin, "generate", generate)
    with gs.mode("eager"), pytest.warns(FutureWarning) as caught:
        model.generate()
    assert [warning.filename for warning in caught] == [__file__]


def test_generate_keeps_its_name_and_signature_in_a_scope(model):
    def described():
        return model.generate.__name__, model.generate.__doc__, inspect.signature(model.generate)

    before = described()
    with gs.mode("eager"):
        assert described() == before


def test_an_unrelated_model_with_a_bodys_name_is_left_alone():
    class LlamaModel(hf.PreTrainedModel):
        def forward(self):
            return "its own"

    with gs.mode("eager", strict=True):
        assert LlamaModel(hf.PreTrainedConfig())() == "its own"

"""A transformers that we do not know gives stock's answer with a reason, or else an error that names what it lacks."""

import ast
import fnmatch
import inspect
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf
from switch.later_transformers import CHANGES
from transformers import GenerationMixin
from transformers.generation.utils import GENERATION_MODES_MAPPING
from transformers.models.llama import modeling_llama

import graphswitch as gs
from graphswitch.models import internals
from graphswitch.models.inspection.registry import DESCRIPTIONS


def test_internals_that_are_gone_or_changed_before_the_first_use(python):
    passed = python("from switch.later_transformers import main; main()").split()
    assert (passed[:-3], len(passed)) == (list(CHANGES), len(CHANGES) + 3)


def test_the_installed_transformers_has_all_that_running_a_model_needs():
    assert internals.incompatibility() is None


def test_it_has_what_single_features_take_from_it():
    assert all(getattr(internals, name) for name in internals._FOUND_ON_USE)


def test_the_version_that_a_reason_recommends_is_the_tested_one():
    assert (
        f"transformers=={internals.TESTED_VERSION}"
        in (Path(__file__).parents[2] / "constraints.txt").read_text().split()
    )


def importers(pattern):
    """The files of the toolkit that import a module of such a name."""

    def modules_in(path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module or ""

    paths = (Path(__file__).parents[2] / "toolkit").rglob("*.py")
    return [path for path in paths if fnmatch.filter(modules_in(path), pattern)]


def test_no_module_imports_from_below_transformers_top_level():
    assert importers("transformers.*") == []


def test_the_decorator_takes_all_of_transformers_through_one_module():
    packages = {path: path.parts[path.parts.index("toolkit") + 1] for path in importers("transformers")}
    assert [path.name for path in packages if packages[path] in ("core", "models", "switch")] == ["internals.py"]


def with_other_arguments(function):
    names = ", ".join(list(inspect.signature(function).parameters)[:5])
    source = f"def {function.__name__}({names}, **rest): return stock({names}, **rest)"
    space = {"stock": function, "__name__": function.__module__}
    exec(compile(source, function.__code__.co_filename, "exec"), space)
    return space[function.__name__]


@pytest.mark.parametrize("name", ["_sample", "_beam_search", "_assisted_decoding", "_sample's arguments"])
def test_changed_private_methods_of_generate_give_stocks_tokens_with_one_warning(model, name):
    inputs, bound_before_the_scope = tiny.prompts(4), model.generate
    expected = model.generate(**inputs, max_new_tokens=4)
    with pytest.MonkeyPatch.context() as patch:
        if name in vars(GenerationMixin):
            patch.setattr(GenerationMixin, "_renamed", vars(GenerationMixin)[name], raising=False)
            patch.delattr(GenerationMixin, name)
            for mode in [mode for mode, method in GENERATION_MODES_MAPPING.items() if method == name]:
                patch.setitem(GENERATION_MODES_MAPPING, mode, "_renamed")
        else:
            patch.setattr(GenerationMixin, "_sample", with_other_arguments(GenerationMixin._sample))
        before = dict(vars(GenerationMixin))
        with gs.mode("eager") as scope, pytest.warns(gs.FallbackWarning, match="changed its _") as caught:
            assert torch.equal(model.generate(**inputs, max_new_tokens=4), expected)
            if name != "_sample":  # without which no stand-in is reached before the model's own
                assert torch.equal(bound_before_the_scope(**inputs, max_new_tokens=4), expected)
        assert (len(caught), scope.report.kernels, dict(vars(GenerationMixin))) == (1, {}, before)


def test_a_model_whose_module_has_renamed_an_attribute_runs_its_own_code(model, monkeypatch):
    source = inspect.getsource(modeling_llama.LlamaRMSNorm.forward).replace("variance_epsilon", "eps")
    exec(f"class LlamaRMSNorm:\n{source}", dict(vars(modeling_llama)), space := {})
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", space["LlamaRMSNorm"].forward)
    for module in model.modules():
        if isinstance(module, modeling_llama.LlamaRMSNorm):
            module.eps = vars(module).pop("variance_epsilon")
    with gs.mode() as scope:
        assert torch.equal(tiny.generate(model, tiny.prompts(4)), tiny.generate(model, tiny.prompts(4), "stock"))
    assert scope.report.ways == {"swapped": 1}
    assert f"{hf.__version__} lacks or has changed its LlamaRMSNorm.variance_epsilon" in scope.report.reasons[0]


def test_a_mistake_in_a_user_s_description_is_raised(model, monkeypatch):
    class Misspelt(gs.models.LlamaLike):
        def norm(self, module):
            return gs.models.Norm(module.wieght, 1e-6)

    monkeypatch.setitem(DESCRIPTIONS, "LlamaForCausalLM", Misspelt)
    with pytest.raises(AttributeError, match="wieght"):
        tiny.generate(model, tiny.prompts(4))

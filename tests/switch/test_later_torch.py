"""A torch that has moved a private name gives the next slower way with a reason, or else an error that names it."""

import ast
from pathlib import Path

import pytest
import torch
from switch.later_torch import CASES, removed

from graphswitch.ops.runtime import torch_internals

ROOT = Path(__file__).parents[2]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


TORCH_OBJECTS = torch.Tensor, torch.nn.Module(), torch.ops.aten.add.Tensor
PRIVATE_ATTRIBUTES = {name for each in TORCH_OBJECTS for name in dir(each) if is_private(name)}


def private_names_in(source):
    nodes = list(ast.walk(ast.parse(source)))
    from_torch = set()  # the names that the file's imports of torch bind
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if path.split(".")[0] == "torch":
                    from_torch.add(alias.asname or alias.name.split(".")[0])
                    if any(map(is_private, path.split("."))):
                        yield path
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.split(".")[0] in from_torch or (node.attr in PRIVATE_ATTRIBUTES and owner != "self"):
                yield ast.unparse(node)
        text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
        if text.startswith(("torch._", "torch.utils._")) or text in PRIVATE_ATTRIBUTES:
            yield text


def test_no_other_source_file_uses_a_private_name_of_torch():
    paths = [path for folder in ("toolkit", "graphs", "eager", "ops") for path in (ROOT / folder).rglob("*.py")]
    paths.remove(ROOT / "ops/runtime/torch_internals.py")
    assert [(path.name, name) for path in paths for name in private_names_in(path.read_bytes())] == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "import torch; torch.library._anything",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "weight._version",
        "attrgetter('_modules')",
        "sys.modules['torch._inductor']",
    ],
)
def test_each_way_to_write_a_private_name_is_found(source):
    assert list(private_names_in(source))


@pytest.mark.parametrize("feature", ["models", "swap", "capture", "compile", "testing"])
def test_the_installed_torch_has_all_that_a_feature_needs(feature):
    assert torch_internals.incompatibility(feature) is None


def test_the_version_that_a_reason_recommends_is_the_tested_one():
    assert f"torch=={torch_internals.TESTED_VERSION}" in (ROOT / "constraints.txt").read_text().split()


def test_a_name_that_is_gone_raises_an_error_with_torch_s_version():
    with removed("torch._dynamo.decorators:mark_unbacked"), pytest.raises(torch_internals.UnknownTorch) as raised:
        torch_internals.mark_unbacked(torch.ones(1), 0)
    assert f"torch {torch.__version__} lacks or has changed its torch._dynamo.decorators" in str(raised.value)


def test_an_attribute_that_is_gone_stops_the_features_that_need_it(monkeypatch):
    monkeypatch.setattr(torch_internals, "_missing", {})
    read = torch_internals._getter("models", torch.Tensor, "_renamed")
    assert "its Tensor._renamed;" in torch_internals.incompatibility("capture")
    with pytest.raises(torch_internals.UnknownTorch, match=r"Tensor\._renamed"):
        read(torch.ones(1))


def test_copying_one_by_one_does_what_torch_s_foreach_does():
    targets, sources = [torch.zeros(2), torch.zeros(3)], [torch.randn(2), torch.randn(3)]
    torch_internals._copy_one_by_one(targets, sources)
    assert all(map(torch.equal, targets, sources))


def test_names_that_are_gone_before_the_first_use(python):
    assert python("from switch.later_torch import main; main()").splitlines() == list(CASES)


def test_only_graph_mode_imports_inductor_s_compiler(python):
    script = """
        import sys, tiny
        tiny.generate(tiny.llama(), tiny.prompts(4), "replay")
        print("torch._inductor.compile_fx" in sys.modules)
    """
    assert python(script) == "False\n"

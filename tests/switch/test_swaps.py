import asyncio
import importlib
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ExtensionFileLoader
from pathlib import Path

import pytest

import graphswitch as gs

NAME = "paddlenlp_ops"
PLAIN, TWIN = ("plain", 3), ("twin", 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    source, include = Path(__file__).with_name("twins.c"), sysconfig.get_path("include")
    subprocess.run(["cc", "-shared", "-fPIC", "-I", include, source, "-o", folder / f"{NAME}.so"], check=True)
    return folder


@pytest.fixture(autouse=True)
def importable(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    finders = list(sys.meta_path)
    yield
    assert sys.meta_path == finders
    if (module := sys.modules.pop(NAME, None)) is not None:
        assert type(module.add) is type(len)
        assert type(module.__loader__) is type(module.__spec__.loader) is ExtensionFileLoader


def add():
    from paddlenlp_ops import add

    return add(1, 2)


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("imported", [True, False], ids=["before", "inside"])
@pytest.mark.parametrize("order", [1, -1], ids=["scope first", "swap first"])
def test_a_function_goes_to_its_twin_in_this_threads_eager_scope_alone(imported, order):
    if imported:
        importlib.import_module(NAME)
    outer, inner = [gs.mode("eager"), gs.swap(NAME)][::order]
    with outer, inner:
        assert add() == TWIN
        assert sys.modules[NAME].alone(1, 2) == in_thread(add) == in_thread(gs.inference(add)) == PLAIN
        for mode in ("graph", "replay", "reference", "stock"):
            assert gs.inference(mode=mode)(add)() == PLAIN
    assert add() == gs.inference(add)() == PLAIN


def test_called_alone_it_holds_for_every_eager_scope_until_undone():
    swap = gs.swap(NAME)
    try:
        original = importlib.import_module(NAME).add
        with gs.mode("eager") as scope:
            assert (add(), in_thread(add), in_thread(gs.inference(add))) == (TWIN, PLAIN, TWIN)
        assert sys.modules[NAME].add is original
        assert scope.report.kernels == {f"{NAME}.add": {"f_add": 1}}
    finally:
        swap.undo()
    assert gs.inference(add)() == PLAIN


def test_a_name_taken_earlier_cannot_follow_and_one_taken_inside_does_not_stick():
    from paddlenlp_ops import add as earlier

    with gs.mode("eager"), gs.swap(NAME):
        from paddlenlp_ops import add as inside

        assert (earlier(1, 2), inside(1, 2)) == (PLAIN, TWIN)
    assert inside(1, 2) == PLAIN


def test_an_error_restores_the_module():
    original = importlib.import_module(NAME).add
    with pytest.raises(TypeError), gs.mode("eager"), gs.swap(NAME):
        sys.modules[NAME].add("one", 2)
    assert sys.modules[NAME].add is original


def test_a_twin_may_call_its_original_under_any_prefix(tmp_path, monkeypatch):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "inner.py").write_text("def get(): return 1\ndef fast_get(): return get() + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with gs.mode("eager"), gs.swap("package.inner", prefix="fast_"):
        from package import inner

        assert inner.get() == 2
    assert inner.get() == 1
    del sys.modules["package"], sys.modules["package.inner"]


def test_bad_arguments_and_a_missing_module_get_clear_errors():
    with pytest.raises(ValueError, match="a module's name"):
        gs.swap(sys)
    with pytest.raises(ValueError, match="prefix"):
        gs.swap(NAME, prefix="")
    with gs.mode(), gs.swap("no_such_module"), pytest.raises(ModuleNotFoundError):
        importlib.import_module("no_such_module")


@pytest.mark.parametrize(("value", "expected"), [("", TWIN), ("1", TWIN), ("0", PLAIN), ("False", PLAIN)])
def test_paddlenlps_names_follow_the_variable(value, expected, monkeypatch):
    @gs.auto_dynamic_graph_pybind
    async def coroutine():
        await asyncio.sleep(0)
        return add()

    monkeypatch.setenv("DYNAMIC_INFERENCE_MODE", value)
    with gs.dynamic_graph_pybind_context():
        assert add() == expected
    assert gs.auto_dynamic_graph_pybind(add)() == asyncio.run(coroutine()) == expected
    assert add() == PLAIN


def test_a_generators_swap_pauses_with_it():
    @gs.auto_dynamic_graph_pybind
    def decorated():
        yield from (add() for _ in range(2))

    @gs.inference
    def with_a_block():
        with gs.swap(NAME):
            yield from (add() for _ in range(2))

    with gs.mode("eager"):
        for generator in (decorated(), with_a_block()):
            assert [(result, add()) for result in generator] == [(TWIN, PLAIN)] * 2

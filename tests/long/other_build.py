"""A pytest plugin for tests/builds.mk: the kernels in the folder KERNELS stand in for the installed ones."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

LIBRARIES = {path.name.partition(".")[0]: path for path in Path(os.environ["KERNELS"]).resolve().glob("_*.so")}
IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")

for name, library in LIBRARIES.items():
    spec = importlib.util.spec_from_file_location(f"graphswitch.eager.cpu.{name}", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

os.environ.pop("LD_PRELOAD", None)  # child processes, such as Inductor's compiler, are not under test


def pytest_collection_modifyitems(items):
    """Leaves out the cases of an instruction set that this build lacks."""
    from graphswitch.eager.cpu import INSTRUCTION_SETS

    lacking = {prefix + isa for isa in INSTRUCTION_SETS if f"_{isa}" not in LIBRARIES for prefix in ("", "cpu/")}
    items[:] = [item for item in items if lacking.isdisjoint(item.name.partition("[")[2][:-1].split("-"))]


@pytest.fixture(scope="session", autouse=True)
def this_build_is_what_runs():
    from graphswitch.eager import cpu

    assert f"_{cpu.INSTRUCTION_SETS[0]}" in LIBRARIES
    for isa in filter(lambda isa: f"_{isa}" in LIBRARIES, cpu.INSTRUCTION_SETS):
        assert Path(cpu._MODULES[isa].__file__) == (library := LIBRARIES[f"_{isa}"])
        assert all(hook in library.read_bytes() for hook in (b"__asan_report_load", b"__ubsan_handle")) == IS_SANITIZED


@pytest.fixture(autouse=IS_SANITIZED)
def no_guard_bytes(monkeypatch):
    """A drawn tensor then ends where its allocation does, so that a read past it is seen too."""
    monkeypatch.setattr("graphswitch.testing.layouts.GUARD", 0)

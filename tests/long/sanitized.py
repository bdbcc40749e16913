"""The pytest plugin of `make sanitize`: the sanitized kernels stand in for the installed ones."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch  # noqa: F401 (first, so that the kernels share its OpenMP pool)

LIBRARIES = set((Path(__file__).resolve().parents[2] / "build/sanitize").glob("_*.so"))

for library in LIBRARIES:
    spec = importlib.util.spec_from_file_location(f"graphswitch.eager.cpu.{library.name.partition('.')[0]}", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

os.environ.pop("LD_PRELOAD", None)  # child processes, such as Inductor's compiler, are not under test


@pytest.fixture(scope="session", autouse=True)
def only_sanitized_kernels_are_loaded():
    from graphswitch.eager.cpu import INSTRUCTION_SETS

    mapped = {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    for isa in INSTRUCTION_SETS:
        (loaded,) = (path for path in mapped if path.name.startswith(f"_{isa}."))
        assert loaded in LIBRARIES
        assert all(hook in loaded.read_bytes() for hook in (b"__asan_report_load", b"__ubsan_handle"))


@pytest.fixture(autouse=True)
def no_guard_bytes(monkeypatch):
    """A drawn tensor then ends where its allocation does, so that a read past it is seen too."""
    monkeypatch.setattr("graphswitch.testing.layouts.GUARD", 0)

"""What `make gpu` does with its stages."""

import re
import runpy
import sys
import tomllib
from importlib.metadata import PackageNotFoundError
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPT = runpy.run_path(str(ROOT / "benchmarks/gpu_report.py"))


def test_a_stage_that_fails_crashes_or_hangs_keeps_its_output_and_stops_no_other(tmp_path):
    programs = {
        "fails": "raise SystemExit('no kernel image')",
        "crashes": "import os; print('so far'); os.kill(os.getpid(), 9)",
        "hangs": "import time; time.sleep(600)",
        "works": "print('the', 'last words')",
    }
    limits = {"hangs": 0.5}
    stages = [
        SCRIPT["Stage"](name, [sys.executable, "-u", "-c", code], limits.get(name)) for name, code in programs.items()
    ]
    path = tmp_path / "new/report.txt"
    assert not SCRIPT["run_all"](stages, path)
    lines = path.read_text().splitlines()
    assert {"no kernel image", "so far", "the last words"} < {*lines}
    outcomes = (
        "fails: failed with status 1",
        "crashes: failed with status -9",
        "hangs: ran out of time",
        "works: passed",
    )
    assert tuple(line.partition(",")[0] for line in lines[-4:]) == outcomes


def test_its_limits_add_up_to_under_ten_minutes_and_it_finds_the_files_with_a_test_for_a_gpu():
    stages = SCRIPT["checking"]([])
    assert sum(stage.seconds + SCRIPT["_GRACE"] for stage in stages) < 600
    named = {ROOT / word for stage in stages for word in stage.command if str(word).startswith("tests/")}
    assert {ROOT / "tests/eager/test_cuda_kernels.py", ROOT / "tests/switch/traced/test_steps.py"} < named
    assert ROOT / "tests/core/test_cuda_counts.py" not in named


def installs(monkeypatch, versions, modules=(), cuda="13.0"):
    """What pip is asked for where every package is new, but for `versions`, in which None stands for an absent one."""

    def version(package):
        if (found := versions.get(package, "9999")) is None:
            raise PackageNotFoundError(package)
        return found

    namespace = SCRIPT["installing"].__globals__
    monkeypatch.setitem(namespace, "version", version)
    monkeypatch.setitem(namespace, "find_spec", lambda module: object() if module in modules else None)
    *stages, build = SCRIPT["installing"](cuda)
    assert build.name == "build"
    return [stage.command[stage.command.index(SCRIPT["PACKAGES"]) + 1 :] for stage in stages]


def test_it_installs_a_package_that_is_there_but_too_old(monkeypatch):
    versions = {"scikit-build-core": "1.1.0", "nanobind": "3.10.0", "peft": "0.9.1"}
    assert installs(monkeypatch, versions) == [("scikit-build-core",), ("--no-deps", "peft")]


def test_it_installs_every_dependency_that_is_absent_but_never_torch(monkeypatch):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.match(r"[\w-]+", line)[0] for line in dependencies]
    assert installs(monkeypatch, dict.fromkeys(names)) == [tuple(name for name in names if name != "torch")]


def test_it_installs_the_cupy_for_torch_s_cuda_and_keeps_a_triton_of_another_name(monkeypatch):
    versions = {"cupy-cuda12x": None, "triton": None}
    assert installs(monkeypatch, versions, modules={"triton"}, cuda="12.8") == [("cupy-cuda12x",)]

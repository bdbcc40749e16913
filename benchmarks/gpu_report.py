"""`make gpu`: builds graphswitch beside this Python's own torch, checks and times it on the GPU, and writes one file.

It needs only the standard library until it has installed the rest, into a folder of its own.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ROOT / "build/gpu"
_EXTRAS = "cuda", "lora", "serve", "testing"
_BUILT_ON_TORCH = "peft", "accelerate"  # with their dependencies, pip would put a second torch into the folder
_GRACE = 10  # seconds, in which a stage that is out of time may print what it has


class Stage(NamedTuple):
    name: str
    command: Sequence[object]
    seconds: float | None = None


def requirements(cuda_version: str) -> dict[str, str]:
    """The packages that pyproject.toml asks for, but for torch, each with its lowest version if it has one."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = pyproject["project"]
    lines = [*project["dependencies"], *pyproject["build-system"]["requires"], *pyproject["dependency-groups"]["gpu"]]
    for extra in _EXTRAS:
        lines += project["optional-dependencies"][extra]
    lowest = {}
    for line in lines:
        package, _, bound = line.partition(";")[0].partition(">=")
        if package.startswith("cupy-"):  # each major version of CUDA has its own
            package = f"cupy-cuda{cuda_version.partition('.')[0]}x"
        lowest[package] = bound
    del lowest["torch"]
    return lowest


def is_lacking(package: str, lowest: str) -> bool:
    """Whether it is absent or too old."""
    try:
        return _numbers(version(package.partition("[")[0])) < _numbers(lowest)
    except PackageNotFoundError:
        # These two also come under other names, as torch's nightly Triton and conda's CuPy do.
        module = package.partition("-")[0]
        return module not in ("triton", "cupy") or find_spec(module) is None


def _numbers(release: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", release))]


def installing(cuda_version: str) -> list[Stage]:
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", PACKAGES
    lacking = [package for package, lowest in requirements(cuda_version).items() if is_lacking(package, lowest)]
    stages = []
    if with_dependencies := [package for package in lacking if package not in _BUILT_ON_TORCH]:
        stages.append(Stage("install", (*pip, *with_dependencies)))
    if alone := [package for package in lacking if package in _BUILT_ON_TORCH]:
        stages.append(Stage("install", (*pip, "--no-deps", *alone)))
    # No CPU kernel is timed, so only the plainest are built.
    portable = "--config-settings=cmake.define.INSTRUCTION_SETS=portable"
    stages.append(Stage("build", (*pip, "--no-index", "--no-deps", "--no-build-isolation", portable, ROOT)))
    return stages


def checking(options: Sequence[str]) -> list[Stage]:
    """Each is a process of its own, since an error on a GPU may spoil all that the same process does after it."""
    processes = min(os.cpu_count() or 1, 16)
    pytest = sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda and not long", "-n", processes
    tests = [path.relative_to(ROOT) for path in sorted(ROOT.glob("tests/**/test_*.py")) if _has_gpu_tests(path)]
    timing = sys.executable, "-u", "benchmarks/gpu.py", *options
    use = sys.executable, "-u", "benchmarks/gpu_uses.py", *options
    return [
        Stage("doctor", (sys.executable, "-m", "graphswitch", "doctor"), 20),
        Stage("tests", (*pytest, *tests), 130),
        Stage("1B", timing, 115),
        Stage("8B", (*timing, "--shape", "8B", "--decode-only", "--no-compiled"), 45),
        Stage("a traced model", (*timing, "--model-type", "stablelm", "--decode-only", "--no-compiled"), 35),
        Stage("8B in the engine", (*use, "engine", "--shape", "8B"), 70),
        Stage("the server", (*use, "server"), 50),
        Stage("a plain PyTorch model", (*use, "own_model"), 50),
    ]


def _has_gpu_tests(path: Path) -> bool:
    """Other files may import packages that are not installed here."""
    return path.parent.name != "long" and bool(re.search(r"def test_\w+\([^)]*\bcuda\b|mark\.cuda", path.read_text()))


def run(stage: Stage, report: TextIO, environment: dict[str, str]) -> str:
    """The stage's output goes straight into the report, so that a crash loses none. Returns how it ended."""
    words, start = [*map(str, stage.command)], time.monotonic()
    print(f"\n== {stage.name}: {' '.join(words)}", file=report, flush=True)
    options = {"cwd": ROOT, "env": environment, "stdout": report, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, start_new_session=True, **options) as process:  # type: ignore[call-overload]
        try:
            status = process.wait(stage.seconds)
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"{stage.name}: {outcome}, in {time.monotonic() - start:.0f} s"


def run_all(stages: Sequence[Stage], path: Path) -> bool:
    """Whether all have passed."""
    environment = os.environ | {"PYTHONPATH": str(PACKAGES), "HF_HUB_OFFLINE": "1"}
    environment["PATH"] = os.pathsep.join([os.environ["PATH"], str(PACKAGES / "bin")])
    outcomes = []
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("")
    with path.open("a") as report:
        for stage in stages:
            outcomes.append(run(stage, report, environment))
            print(outcomes[-1], flush=True)
        print("\n== summary", *outcomes, sep="\n", file=report)
    print(f"Please send back {path}.")
    return all(": passed," in outcome for outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to gpu.py and gpu_uses.py.")
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-report.txt")
    options, for_timing = parser.parse_known_args()
    ask = "import torch; assert torch.cuda.is_available(); print(torch.version.cuda)"
    if (answer := subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True, check=False)).returncode:
        raise SystemExit(f"{sys.executable} has no torch that sees a CUDA GPU; name one that has: make gpu PYTHON=...")
    sys.path.insert(0, str(PACKAGES))
    stages = [*installing(answer.stdout.strip()), *checking(for_timing)]
    if shutil.which("nvidia-smi"):
        stages.insert(0, Stage("driver", ["nvidia-smi"], 10))
    if not run_all(stages, options.output):
        raise SystemExit(1)


if __name__ == "__main__":
    main()

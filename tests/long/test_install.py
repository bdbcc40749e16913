"""The package as users get it: in an empty environment outside the checkout, from `make wheel` or from a git URL."""

import os
import platform
import re
import shutil
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest
from server.hosting import launched

pytestmark = pytest.mark.long
ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KERNELS = {"x86_64": {"_portable", "_avx2", "_avx512", "_avx512_bf16"}, "aarch64": {"_portable", "_neon_dot"}}


def wheel():
    (made,) = ROOT.glob("dist/*manylinux*.whl")
    return made


def test_the_wheel_has_every_instruction_set_and_no_other_library_or_leftover():
    files = [Path(name) for name in zipfile.ZipFile(wheel()).namelist() if not name.endswith("/")]
    assert {file.name.partition(".")[0] for file in files if ".so" in file.suffixes} == KERNELS[platform.machine()]
    assert Path("graphswitch/__init__.pyi") in files  # the package reads its names from there
    suffixes = {file.suffix for file in files if file.parts[0] == "graphswitch"}
    assert suffixes <= {".py", ".pyi", ".so", ".cu", ".cuh", ".typed"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_example_and_the_server_run(source, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv/bin/python"
    no_compiler = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC", "CXX")}
    no_compiler["PATH"] = str(python.parent)
    url, installing = (wheel().as_uri(), no_compiler) if source == "wheel" else (f"git+{ROOT.as_uri()}", None)
    install = [python, "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    strictly = f"import warnings, graphswitch\nwarnings.simplefilter('error', graphswitch.FallbackWarning)\n{example}"

    subprocess.run([*install, url], cwd=tmp_path, env=installing, check=True)
    assert "Paris" in subprocess.check_output([python, "-c", strictly], cwd=tmp_path, env=no_compiler, text=True)

    subprocess.run([*install, "graphswitch[serve]"], cwd=tmp_path, env=no_compiler, check=True)
    with launched("--model", MODEL, python=python, cwd=tmp_path, env=no_compiler) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.api.chat.completions.create(model=MODEL, messages=question, temperature=0, max_tokens=16)
        assert "Paris" in reply.choices[0].message.content
    shutil.rmtree(tmp_path / "venv")

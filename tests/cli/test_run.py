import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from graphswitch.cli import app

SCRIPT = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import beside, tiny

def late():
    time.sleep(0.3)
    print(model.generate(**tiny.prompts(3), max_new_tokens=beside.COUNT).shape[1])

model, idle = tiny.llama(), ThreadPoolExecutor(1)
idle.submit(print, __name__, sys.argv).result()
threading.Thread(target=late).start()
sys.exit(3)
"""


def test_a_script_keeps_its_arguments_threads_and_status_and_the_report_comes_last(tmp_path):
    (tmp_path / "beside.py").write_text("COUNT = 4")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "graphswitch", "run", "--mode", "replay", script, "--mode", "x", "--help"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (3, f"__main__ {[str(script), '--mode', 'x', '--help']}\n7\n")
    assert "mode replay: 1 accelerated, 0 fallbacks, 0 compiles, 1 captures" in done.stderr


def test_an_error_is_the_script_s_own_and_a_missing_script_is_refused(tmp_path):
    (script := tmp_path / "script.py").write_text("1 / 0")
    result = CliRunner().invoke(app, ["run", str(script)])
    assert result.exit_code == 1
    assert result.stderr.count("File ") == 1
    assert "ZeroDivisionError" in result.stderr
    assert "Nothing was switched" in result.stderr
    assert CliRunner().invoke(app, ["run", "missing.py"]).exit_code == 2


PACKAGE = """
import multiprocessing, subprocess, sys
from family import child

if __name__ == "__main__":
    print(__name__, sys.argv[0].endswith("__main__.py"), sys.argv[1:], flush=True)
    (process := multiprocessing.get_context("spawn").Process(target=child)).start()
    process.join()
    subprocess.run([sys.executable, "-c", "import transformers, family; family.child()"])
    subprocess.run([sys.executable, "-c", "import sys; print(sys.is_customised, 'torch' in sys.modules)"])
"""
CHILD = """
def child():
    from graphswitch.ops.runtime.scope import active_scope
    print(active_scope().mode, active_scope().quantize, flush=True)
"""


@pytest.mark.long
def test_a_module_runs_as_with_python_m_and_its_children_are_in_the_mode(tmp_path):
    (tmp_path / "family").mkdir(), (tmp_path / "site").mkdir()
    (tmp_path / "family/__init__.py").write_text(CHILD), (tmp_path / "family/__main__.py").write_text(PACKAGE)
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.is_customised = True")
    command = [
        sys.executable,
        "-m",
        "graphswitch",
        "run",
        "--mode",
        "replay",
        "--quantize",
        "int8",
        "-m",
        "family",
        "-m",
    ]
    paths = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["__main__ True ['-m']", "replay int8", "replay int8", "True False"]

"""Help and bad arguments are answered without torch, which takes seconds to import."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
from graphswitch.cli import app
try:
    app(sys.argv[1:])
finally:
    print(sorted({"torch", "transformers", "numpy"} & sys.modules.keys()))
"""


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--help", 0),
        ("--version", 0),
        ("generate --help", 0),
        ("generate", 2),
        ("generate hi --mode fast", 2),
        ("generate hi --top-p 7 --dtype int3", 2),
        ("generate --input missing.csv", 2),
        ("run --quantize int3 script.py", 2),
        ("run -m no_such_module", 2),
        ("verify --ops --model m", 2),
        ("bench --batch-size 0", 2),
        ("chat --mode fast", 2),
        ("serve --api-key=", 2),
    ],
)
def test_torch_is_not_imported(arguments, status):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *arguments.split()], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, "[]")


@pytest.mark.parametrize(
    "first",
    [
        "import graphswitch as gs; ops = gs.ops",
        pytest.param("import graphswitch.testing, graphswitch.ops as ops", marks=pytest.mark.long),
    ],
)
def test_whatever_is_used_first_the_ops_have_their_kernels_and_the_decorator_needs_no_loader(python, first):
    script = f"""
        import sys
        for name in ("engine", "checkpoints", "calibration"):  # as if transformers had moved a part that they use
            sys.modules[f"graphswitch.{{name}}"] = None
        {first}
        print(sorted({{kernel.device for kernel in ops.linear.kernels}}))
        from graphswitch import current_mode, inference
        print(inference(lambda: current_mode())())
    """
    assert python(script) == "['cpu', 'cuda']\nauto\n"


def test_generate_collects_garbage_again_once_it_has_its_imports(python):
    script = """
        import gc, sys
        from graphswitch.cli import answer, main
        answer.answer = lambda *_: print(gc.isenabled(), gc.get_freeze_count() > 100_000)
        sys.argv[1:] = "generate", "hi"
        main()
    """
    assert python(script) == "True True\n"

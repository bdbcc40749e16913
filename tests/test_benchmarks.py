"""The benchmarks are scripts beside one another, so the package's import contracts do not reach them."""

import ast
import graphlib
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "benchmarks"


def imported_by(path):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_no_benchmarks_import_each_other_in_a_circle():
    imports = {path.stem: set(imported_by(path)) for path in FOLDER.glob("*.py")}
    assert "contenders" in imports["worker"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which names the circle

"""The source imports what the package declares, and nothing that it merely gets through another package."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
USERS_EXTRAS = ("testing", "cuda", "lora", "serve", "embeddings", "tables")
DISTRIBUTIONS = {
    "cupy": "cupy-cuda13x",
    "PIL": "pillow",
}  # those that are not named as their modules are


def normalised(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def declared():
    project = PYPROJECT["project"]
    groups = [project["dependencies"], *(project["optional-dependencies"][extra] for extra in USERS_EXTRAS)]
    return {normalised(re.match(r"[\w.-]+", requirement)[0]) for group in groups for requirement in group} - {
        "graphswitch"
    }


def distributions_in(source):
    modules = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                modules.update(alias.name for alias in names)
            case ast.ImportFrom(module=module, level=0):
                modules.add(module)
            case ast.Call(args=[ast.Constant(value=str(module)), *_]) if re.search(
                "import_module|^library$", ast.unparse(node.func)
            ):
                modules.add(module)
    packages = {module.partition(".")[0] for module in modules} - {"", "graphswitch", *sys.stdlib_module_names}
    return {DISTRIBUTIONS.get(package, normalised(package)) for package in packages}


def imported():
    """Each distribution, with a file that imports it."""
    folders = PYPROJECT["tool"]["scikit-build"]["wheel"]["force-include"]
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return {name: str(path.relative_to(ROOT)) for path in paths for name in distributions_in(path.read_bytes())}


def test_every_imported_package_is_declared():
    assert {name: path for name, path in imported().items() if name not in declared()} == {}


def test_every_declared_package_is_imported():
    assert declared() - imported().keys() == set()


def test_imports_are_found_in_functions_and_by_name():
    source = "import os, a_b.c\nfrom . import d\ndef f():\n    from e.g import h\n    importlib.import_module('i.j')"
    assert distributions_in(source) == {"a-b", "e", "i"}

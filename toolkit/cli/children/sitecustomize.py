"""Puts a child of `graphswitch run` in its mode. Python runs this at its start, since the folder is on PYTHONPATH.

The mode begins when the child imports transformers or graphswitch, so other children start as quickly as before.
A child may run any version of Python, so this needs nothing but the standard library.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any


class _Trigger:
    """An import hook that fires once: it loads transformers or graphswitch as usual, and then enables the mode."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("transformers", "graphswitch"):
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            self._spec, self._loader, spec.loader = spec, spec.loader, self
        return spec

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        if importlib.util.find_spec("graphswitch") is not None:
            importlib.import_module("graphswitch").enable(**_OPTIONS)
        else:
            print(f"graphswitch is not installed for {sys.executable}, so this child runs on stock", file=sys.stderr)


def _run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if _OPTIONS := json.loads(os.environ.get("_GRAPHSWITCH_RUN", "{}")):
        sys.meta_path.insert(0, _Trigger())
    _run_the_hidden_sitecustomize()

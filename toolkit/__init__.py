"""One decorator runs an unchanged transformers generate function on fast, exact kernels.

The public interface is the names in __init__.pyi, and `__all__` in `graphswitch.ops`, `.models` and `.testing`. Other
modules may change in any release.
"""

from importlib import import_module as _import_module

import lazy_loader as _lazy_loader

_load, _, _NAMES = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _NAMES if name != "testing"]  # so that `import *` needs no Hypothesis

_KERNELS = ".eager.cpu", ".eager.cuda", ".graphs"
"""Importing these gives the ops their kernels, and the operators that a compiler sees."""


def __getattr__(name: str) -> object:
    """Nothing is imported until a name is used, so that the command line can answer without torch.

    The package's own modules must therefore not ask it for a name: they write `import graphswitch.ops as ops`.
    """
    if name == "__version__":
        return _import_module("importlib.metadata").version("graphswitch")
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module in _KERNELS:
        _import_module(module, __name__)
    return _load(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})

"""The C++ kernels. Importing this registers them, once for each instruction set that the CPU has."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.ops import logprobs, lossless, pointwise, quantiser, rescoring, rotation, rows, sampling, tiling
from graphswitch.ops.runtime.block import Block
from graphswitch.ops.runtime.registry import Kernel
from graphswitch.ops.runtime.torch_internals import EXTENSION_FILE

from .cgroups import cpu_quota
from .tuning import Tuning, best_tuning, cache_file

T = TypeVar("T")
ISA_VARIABLE = "GRAPHSWITCH_CPU_ISA"
_MIN_BYTES_TO_TUNE = 64 * 2**20  # bytes of weights; fewer stay in the CPU's caches

_RUNNABLE: list[str] = importlib.import_module("._portable", __name__).instruction_sets()
INSTRUCTION_SETS = [isa for isa in _RUNNABLE if find_spec(f"._{isa}", __name__)]
"""The instruction sets that this CPU can run and this build has, fastest first."""

_MODULES = {isa: importlib.import_module(f"._{isa}", __name__) for isa in INSTRUCTION_SETS}
_NATIVE = _MODULES["portable"]
(OPENMP_RUNTIME,) = {module.share_openmp(EXTENSION_FILE) for module in _MODULES.values()}
"""The file of torch's OpenMP, whose threads the kernels use. A torch without one leaves them a single thread."""

_HOMES = ops, logprobs, lossless, pointwise, quantiser, rescoring, rotation, rows, sampling, tiling
_BY_NAME = {name: value for home in _HOMES for name, value in vars(home).items()}
_OPS = [_BY_NAME[name] for name in _NATIVE.ops]
_selected = INSTRUCTION_SETS[0]
_tunings: dict[str, Tuning] = {}


def select_instruction_set() -> str:
    """Put the kernels of the set that GRAPHSWITCH_CPU_ISA names, or of the fastest, first. Returns its name."""
    global _selected
    isa = os.environ.get(ISA_VARIABLE, "").strip().lower() or INSTRUCTION_SETS[0]
    if isa not in _MODULES:
        raise ValueError(f"{ISA_VARIABLE} is {isa!r}, but this CPU can run only {', '.join(INSTRUCTION_SETS)}")
    if isa != _selected:
        for op in _OPS:
            op.kernels = tuple(sorted(op.kernels, key=lambda kernel: _priority(kernel, isa)))
        _selected = isa
    return isa


def _priority(kernel: Kernel, isa: str) -> int:
    """Users' kernels come first, then the selected instruction set's, and then the rest."""
    if not kernel.native:
        return 0
    return 1 if kernel.name == f"cpu/{isa}" else 2


def tune() -> Tuning:
    """Have the selected kernels read weights in this machine's fastest way, and return that."""
    if _selected not in _tunings:
        _tunings[_selected] = best_tuning(_MODULES[_selected])
        _MODULES[_selected].tune(*_tunings[_selected])
    return _tunings[_selected]


def tune_for(weights: Iterable[Tensor]) -> None:
    if _selected not in _tunings and sum(weight.nbytes for weight in weights if weight.is_cpu) >= _MIN_BYTES_TO_TUNE:
        tune()


def tuning_file() -> Path:
    return cache_file(_MODULES[_selected])


def has_only_our_kernels() -> bool:
    return all(op.kernels[0].native for op in _OPS)


def torch_forms() -> tuple[str, Any]:
    """The kernels' name, and their module. Its `torch_linear` and the like take tensors as torch does."""
    return f"cpu/{_selected}", _MODULES[_selected]


def identities(containers: list[Any], objects: list[Any], tensors: list[Tensor]) -> bytes:
    """Bytes that change with the items of some dicts and lists, other objects' classes, or tensors' addresses."""
    found: bytes = _NATIVE.identities(containers, objects, tensors)
    return found


def checksums(tensors: list[Tensor]) -> list[int]:
    """A checksum of each tensor's memory, from its first element to its last. Every instruction set gives the same."""
    found: list[int] = _MODULES[_selected].checksums(tensors)
    return found


def with_team(function: Callable[[], T]) -> T:
    """Run a function of many small ops with the threads standing by, so that no op has to gather them.

    torch's own ops have one thread meanwhile, so this is not done once a user has registered a kernel.
    """
    result: T = _MODULES[_selected].with_team(function) if has_only_our_kernels() else function()
    return result


def thread_count() -> int:
    """torch's thread count, capped by the CPUs that the process may use and by its container's quota."""
    return int(_NATIVE.thread_count())


def release_threads() -> None:
    """End this thread's OpenMP team. While a second team exists, GNU OpenMP lets each sleep between ops."""
    _NATIVE.release_threads()


class capped_threads(Block[None]):
    """Hold this thread's other parallel regions, such as those in compiled code, to our own thread count."""

    def __init__(self) -> None:
        self._wanted = torch.get_num_threads()

    def _open(self) -> None:
        _NATIVE.set_pool_size(min(self._wanted, _MODULES[_selected].team_size()))

    def _close(self) -> None:
        _NATIVE.set_pool_size(self._wanted)


@contextmanager
def forced_threads(count: int) -> Iterator[None]:
    """For tests: split every launch, however small, over exactly this many threads."""
    for module in _MODULES.values():
        module.force_threads(count)
    try:
        yield
    finally:
        for module in _MODULES.values():
            module.force_threads(0)


def _register() -> None:
    quota = cpu_quota() or os.cpu_count() or 1
    for isa, module in _MODULES.items():
        module.connect(torch, vars(ops), quota)
        module.tune(*Tuning())
        for op in _OPS:
            op.kernels += (Kernel(f"cpu/{isa}", "cpu", getattr(module, op.name), native=True, program=module.Program),)
    os.register_at_fork(before=release_threads)


_register()

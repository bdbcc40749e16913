"""Registers the CUDA kernels. Triton and CuPy are imported only when a CUDA tensor first reaches one."""

from pathlib import Path
from typing import Any

import graphswitch.ops as ops
from graphswitch.eager import cpu as cpu  # the CPU's kernels come first, since they are the quicker to decline
from graphswitch.ops.fused import gated_linear, qkv_cache_write
from graphswitch.ops.outcomes import step_outcomes
from graphswitch.ops.runtime.registry import Kernel, Op

from .checked import CheckedKernel
from .probe import LIBRARIES

OPS = [*(op for op in vars(ops).values() if isinstance(op, Op)), gated_linear, qkv_cache_write, step_outcomes]


def kernel_for(op: Op[..., Any], device: str = "cuda") -> Kernel | None:
    """An op's launcher is the function of its name, in the file of its stem under triton/ or cupy/."""
    stem = op.definition.__module__.rpartition(".")[2]
    for library in LIBRARIES:
        if (Path(__file__).parents[1] / library / f"{stem}.py").exists():
            checked = CheckedKernel(op, library, stem, device)
            return Kernel(f"cuda/{library}", device, checked, native=True, explain=checked.explain)
    return None


def _register() -> None:
    for op in OPS:
        if (kernel := kernel_for(op)) is not None:
            op.kernels += (kernel,)


_register()

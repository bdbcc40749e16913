"""A GPU, imitated on CPU tensors: the real kernels and launch code, under stand-ins for what runs them.

It checks the numbers, the indexing, the barriers and the rules of capture. It says nothing about real streams,
memory pools, tensor cores' rounding or speed.
"""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import torch

from emulation import streams
from graphswitch.core import step_sizes
from graphswitch.eager.cuda import OPS, kernel_for
from graphswitch.graphs import cuda, runner
from graphswitch.switch.swapped.limits import Limits

SMALL_STEPS = step_sizes.StepSizes(min_rows=4, shortest_history=256, growth=8, token_step=16)
"""Padding to a real GPU's sizes would take the interpreter minutes."""


@cache
def tried_kernel(op):
    """Shared between tests, so that its first-use check runs once."""
    return kernel_for(op, "cpu")


def trusted_kernel(op, device="cpu"):
    """It has no first-use check, which would double the time of a test that judges every call itself."""
    if (kernel := kernel_for(op, device)) is not None:
        kernel.run._try = lambda *_: ""
    return kernel


def install(monkeypatch, make_kernel=tried_kernel):
    """From here on the CPU stands for a GPU. Returns that device, and every CUDA graph that is made."""
    from emulation import host_cupy, interpreter

    streams.install(monkeypatch)
    host_cupy.install(monkeypatch)
    interpreter.install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80 * 2**30))
    monkeypatch.setattr(step_sizes, "ON_CUDA", SMALL_STEPS)
    monkeypatch.setattr(Limits, "of", lambda limits, x: limits.on_cuda)
    monkeypatch.setattr(Limits, "for_experts", lambda limits, x: limits.experts_on_cuda)
    monkeypatch.setitem(runner.BACK_ENDS, "cpu", cuda.CudaRecording)
    monkeypatch.setattr(cuda, "_devices", {})
    for op in OPS:
        if kernel_for(op) is not None:
            monkeypatch.setattr(op, "kernels", (make_kernel(op),))
    add_widening_matmul()
    return streams.spy(monkeypatch, "cpu")


@cache
def add_widening_matmul():
    """torch has `mm(..., out_dtype=)` for CUDA alone."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype_out", lambda a, b, dtype, *, out: out.copy_(a.to(dtype) @ b.to(dtype)), "CPU")
    return library

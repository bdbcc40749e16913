"""A GPU, imitated on CPU tensors: the real kernels and launch code, under stand-ins for what runs them.

It checks the numbers, the indexing, the barriers and the rules of capture. It says nothing about real streams,
memory pools, tensor cores' rounding or speed.
"""

from contextlib import nullcontext
from functools import cache

import torch

import graphswitch as gs
from graphswitch.eager.cuda import kernel_for
from graphswitch.graphs import cuda, runner
from graphswitch.ops.registry import Op

from . import streams

OPS = [value for value in vars(gs.ops).values() if isinstance(value, Op)]


@cache
def tried_kernel(op):
    """Shared between tests, so that its first-use check runs once."""
    return kernel_for(op, "cpu")


def install(monkeypatch, make_kernel=tried_kernel):
    """From here on the CPU stands for a GPU. Returns that device, and every CUDA graph that is made."""
    from . import host_cupy, interpreter

    streams.install(monkeypatch)
    host_cupy.install(monkeypatch)
    interpreter.install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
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

"""Runs the host's side of Triton's launches with no GPU: kernels are compiled for one, and launches only noted."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from emulation import trusted_kernel
from graphswitch.eager.cuda import OPS, kernel_for

launches = []  # each one's binary, grid and arguments


def launcher(source, metadata):
    return lambda *given: launches.append((metadata.hash, given[:3], given[9:]))


def install():
    """The Triton kernels then take CPU tensors, and leave their outputs unwritten."""
    utils = SimpleNamespace(
        load_binary=lambda *_: (object(), object(), 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": 227 * 1024},
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            launcher_cls=launcher,
            utils=utils,
        )
    )
    torch.cuda.device, torch.cuda.is_current_stream_capturing = nullcontext, lambda: False
    torch.cuda.get_device_capability = lambda device: (9, 0)
    for op in OPS:
        if (kernel := kernel_for(op)) is not None and kernel.name == "cuda/triton":
            op.kernels = (trusted_kernel(op),)

"""The few names of CuPy that our launch code uses, over CUDA C that is built for the host."""

import ctypes
import re
import subprocess
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from emulation import streams
from graphswitch.eager.cupy import launch

lock = threading.Lock()  # the shim's state is global
local = threading.local()


@cache
def build(source):
    entries = [
        f'extern "C" const char* run_{name}(const unsigned* shape, void** arguments, const size_t* sizes) '
        f"{{ return shim::launch({name}, shape, arguments, sizes); }}"
        for name in kernel_names(source)
    ]
    with tempfile.TemporaryDirectory() as folder:
        library, shim = Path(folder, "kernels.so"), Path(__file__).with_name("shim.h")
        flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-fno-gnu-unique", "-shared", "-fPIC", "-include", shim]
        code = "\n".join([source, *entries])
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", library], input=code, text=True, check=True)
        return ctypes.CDLL(str(library))


def kernel_names(source):
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\(\d+\)\s+)?(\w+)\(", source)


class RawKernel:
    def __init__(self, source, name, options):
        self.name, self.run = name, getattr(build(source), f"run_{name}")
        self.run.restype = ctypes.c_char_p

    def __call__(self, grid, block, arguments):
        values = [np.asarray(argument) for argument in arguments]
        assert all(value.size == 1 for value in values)  # which CuPy passes by value
        shape = np.array([*(*grid, 1)[:2], *block], np.uintc)
        sizes = np.array([*(value.nbytes for value in values), 0], np.uintp)

        def run():
            addresses = np.array([value.ctypes.data for value in values], np.uintp)
            with lock:
                problem = self.run(shape.ctypes, addresses.ctypes, sizes.ctypes)
            assert problem is None, problem

        streams.launch_kernel(getattr(local, "handle", None), self.name, grid, run)


@contextmanager
def from_external(stream):
    _, local.handle = stream.__cuda_stream__()
    try:
        yield
    finally:
        del local.handle


def install(monkeypatch):
    cuda = SimpleNamespace(Device=nullcontext, Stream=SimpleNamespace(from_external=from_external))
    monkeypatch.setattr(launch, "cupy", SimpleNamespace(RawKernel=RawKernel, cuda=cuda))
    monkeypatch.setattr(launch, "_kernel", cache(launch._kernel.__wrapped__))

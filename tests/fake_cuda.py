"""Enough of torch.cuda's streams and graphs to run the CUDA back end on CPU tensors.

As on a GPU, a capture changes no memory, refuses the default stream and host reads, and replays on the very
tensors that it saw. It says nothing about real streams, pools or kernels.
"""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from graphswitch.graphs import cuda, runner
from graphswitch.ops import registry

local = threading.local()


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    wait_event = record = wait_stream


DEFAULT = Stream()


def current_stream():
    return getattr(local, "stream", DEFAULT)


@contextmanager
def stream(chosen):
    before, local.stream = current_stream(), chosen
    try:
        yield
    finally:
        local.stream = before


class Graph(TorchDispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        if current_stream() is DEFAULT:
            raise RuntimeError("a graph must be captured on a side stream")
        self.calls, self.overwritten, self.handle = [], [], pool or object()
        self.__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = function(*args, **(kwargs or {}))
        if isinstance(result, bool | int | float):
            raise RuntimeError("a host read while capturing")
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            self.calls.append((function, args, kwargs or {}, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, old in reversed(self.overwritten):
            tensor.copy_(old)

    def replay(self):
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                old.copy_(new)

    def pool(self):
        return self.handle


def spy(monkeypatch, device="cuda:0"):
    graphs = []

    class Counted(torch.cuda.CUDAGraph):
        replays = 0

        def capture_begin(self, **options):
            self.stream = torch.cuda.current_stream()
            graphs.append(self)
            super().capture_begin(**options)

        def replay(self):
            self.replays += 1
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    return SimpleNamespace(device=torch.device(device), graphs=graphs)


def install(monkeypatch):
    parts = {"CUDAGraph": Graph, "Stream": Stream, "Event": Stream, "stream": stream, "current_stream": current_stream}
    for name, part in (parts | {"device": nullcontext}).items():
        monkeypatch.setattr(torch.cuda, name, part)
    monkeypatch.setitem(runner.BACK_ENDS, "cpu", cuda.CudaRecording)
    monkeypatch.setattr(cuda, "_devices", {})
    for op in registry.REGISTRY.values():  # as on a GPU: no C++ kernels, and no checks that read indices
        monkeypatch.setattr(op, "kernels", ())
        monkeypatch.setattr(op, "_checks", [])
    return spy(monkeypatch, "cpu")

"""torch.cuda's streams and graphs.

As on a GPU, a capture changes no memory, refuses the default stream and host reads, takes only the launches on its
own stream, and replays on the very memory that it saw.
"""

import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

local = threading.local()
capturing = {}  # graphs, by their stream's handle


class Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream = id(self)

    def wait_stream(self, other):
        pass

    wait_event = record = wait_stream


DEFAULT = Stream()


def current_stream(device=None):
    return getattr(local, "stream", DEFAULT)


@contextmanager
def stream(chosen):
    before, local.stream = current_stream(), chosen
    try:
        yield
    finally:
        local.stream = before


def enqueue(handle, launch):
    if handle in capturing:
        capturing[handle].launches.append(launch)
    else:
        launch()


class Graph(TorchDispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        if current_stream() is DEFAULT:
            raise RuntimeError("a graph must be captured on a side stream")
        self.launches, self.overwritten, self.handle = [], [], pool or object()
        capturing[current_stream().cuda_stream] = self
        self.__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function._schema.is_mutable:
            written = kwargs.get("out", args[0])
            self.overwritten.append((written, written.clone()))
        result = function(*args, **kwargs)
        if isinstance(result, bool | int | float):
            raise RuntimeError("a host read while capturing")
        if not function.is_view:
            self.launches.append(partial(repeat, function, args, kwargs, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        del capturing[current_stream().cuda_stream]
        for tensor, old in reversed(self.overwritten):
            tensor.copy_(old)

    def replay(self):
        for launch in self.launches:
            launch()

    def pool(self):
        return self.handle


def repeat(function, args, kwargs, result):
    for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
        old.copy_(new)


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
    parts["is_current_stream_capturing"] = lambda: current_stream().cuda_stream in capturing
    for name, part in parts.items():
        monkeypatch.setattr(torch.cuda, name, part)

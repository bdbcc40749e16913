"""torch.cuda's streams and graphs.

As on a GPU, a capture changes no memory, refuses the default stream and host reads, takes only the launches on its
own stream, and replays on the very memory that it saw. As in torch, a stream gets a cuBLAS workspace at its first
product, which is freed when any graph of that stream dies; and a pool ends with its last graph.
"""

import itertools
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

local, handles = threading.local(), itertools.count(1)
capturing = {}  # graphs, by their stream's handle
workspaces = {}  # by their stream's handle
events = []  # what the host has queued and waited for, in order


class Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream = next(handles)

    def wait_stream(self, other):
        pass

    wait_event = record = wait_stream

    def synchronize(self):
        events.append("sync")


class Workspace:
    """One from a pool stays mapped when it is freed."""

    def __init__(self, is_pooled):
        self.is_pooled, self.is_freed = is_pooled, False

    def use(self):
        if self.is_freed and not self.is_pooled:
            raise RuntimeError("an illegal memory access: the cuBLAS workspace has been freed")


def free_workspaces(*handles):
    """By default all of them, as Inductor does whenever it records a graph."""
    for handle in handles or list(workspaces):
        if handle in workspaces:
            workspaces.pop(handle).is_freed = True


def on_cublas(product):
    def run(*args, **kwargs):
        handle = current_stream().cuda_stream
        enqueue(handle, workspaces.setdefault(handle, Workspace(handle in capturing)).use)
        return product(*args, **kwargs)

    return run


class Pool:
    def __init__(self):
        self.graphs = weakref.WeakSet()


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


def launch_kernel(handle, name, grid, launch):
    enqueue(handle, lambda: (events.append((name, grid)), launch()))


class Graph(TorchDispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        if current_stream() is DEFAULT:
            raise RuntimeError("a graph must be captured on a side stream")
        if pool is not None and not pool.graphs:
            raise RuntimeError("that pool has ended")
        self.launches, self.overwritten, self.handle = [], [], pool or Pool()
        self.handle.graphs.add(self)
        weakref.finalize(self, free_workspaces, current_stream().cuda_stream)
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
    if "empty" not in function.name():
        events.append((function.name(), None))
    for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
        old.copy_(new)


def spy(monkeypatch, device="cuda:0"):
    """What is known of each graph in a shared pool. It keeps none of them alive."""
    graphs = []

    class Counted(torch.cuda.CUDAGraph):
        def capture_begin(self, pool, **options):
            self.facts = SimpleNamespace(stream=torch.cuda.current_stream(), pool=pool, replays=0)
            graphs.extend([self.facts] * (pool is not None))
            super().capture_begin(pool=pool, **options)

        def replay(self):
            self.facts.replays += 1
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    return SimpleNamespace(device=torch.device(device), graphs=graphs)


def install(monkeypatch):
    parts = {"CUDAGraph": Graph, "Stream": Stream, "Event": Stream, "stream": stream, "current_stream": current_stream}
    parts["is_current_stream_capturing"] = lambda: current_stream().cuda_stream in capturing
    for name, part in parts.items():
        monkeypatch.setattr(torch.cuda, name, part)
    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, on_cublas(getattr(torch, name)))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: events.append("upload") or tensor)
    events.clear()

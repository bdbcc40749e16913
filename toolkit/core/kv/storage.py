"""The tensors of a cache, which grow and shrink a group of layers at a time."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor

from graphswitch.eager.cpu.cgroups import free_memory, memory_limit
from graphswitch.graphs.cuda import Turns
from graphswitch.graphs.memory import mmap_empty
from graphswitch.models.parts import Group, LayerShape
from graphswitch.models.step import LayerCache
from graphswitch.ops.runtime.torch_internals import foreach_copy_


def host_memory() -> int:
    """The machine's bytes, or fewer if a control group limits this process."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, memory_limit() or physical)


def free_host_memory() -> int:
    """The bytes that can be had without swapping, or fewer if a control group limits this process."""
    available: int = psutil.virtual_memory().available
    in_groups = free_memory()
    return available if in_groups is None else min(available, in_groups)


class Storage:
    """Each tensor's first dim counts its group's entries: blocks, window blocks or states.

    Attributes:
        version: is replaced whenever the tensors move.
    """

    def __init__(self, shapes: Sequence[LayerShape], block_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.version, self._device = object(), device
        self._turn: Callable[[], Any] = Turns(device).take if device.type == "cuda" else nullcontext
        self._groups = [shape.group for shape in shapes]
        self._layers: list[LayerCache] = [
            tuple(mmap_empty((0, *size), kind, device) for size, kind in shape.entries(block_size, dtype))
            for shape in shapes
        ]
        self._entry_bytes = {
            group: sum(math.prod(tensor.shape[1:]) * tensor.itemsize for tensor in self._tensors(group))
            for group in set(self._groups)
        }
        self._counts: dict[Group, int] = {}

    def entry_bytes(self, group: Group) -> int:
        return self._entry_bytes.get(group, 0)

    def bytes_past(self, group: Group, count: int) -> int:
        return max(self._counts.get(group, 0) - count, 0) * self.entry_bytes(group)

    @contextmanager
    def locked(self) -> Iterator[Sequence[LayerCache]]:
        """Each layer's tensors. On a GPU, work on them is ordered, whatever stream each thread is on."""
        with self._turn():
            yield self._layers

    def copy(self, group: Group, pairs: Sequence[tuple[int, int]]) -> None:
        """From the first of each pair to the second."""
        with self.locked():
            if pairs and (tensors := self._tensors(group)):
                sources = [tensor[source] for source, _ in pairs for tensor in tensors]
                targets = [tensor[target] for _, target in pairs for tensor in tensors]
                foreach_copy_(targets, sources)

    def resize(self, group: Group, count: int, occupied: int) -> None:
        """Keeps the first `occupied` entries. If it cannot grow, it has its old size again and raises MemoryError."""
        size, before = count * self.entry_bytes(group), self._counts.get(group, 0)
        try:
            if self._device.type == "cpu" and count > before and size > host_memory():
                raise MemoryError
            self._move_to(group, count, occupied)
        except MemoryError:
            if count > before:  # otherwise the layers that could not shrink only have more room than is used
                self._move_to(group, before, occupied)
                raise MemoryError(
                    f"there is no room on {self._device} for a cache of {size / 2**30:,.1f} GiB; "
                    "use fewer or shorter rows"
                ) from None
        self._counts[group] = count

    def _tensors(self, group: Group | None) -> list[Tensor]:
        return [
            tensor for layer, own in zip(self._layers, self._groups, strict=True) if own == group for tensor in layer
        ]

    def _move_to(self, group: Group, count: int, occupied: int) -> None:
        with self.locked():
            for index, layer in enumerate(self._layers):  # one at a time, so the peak stays low
                if self._groups[index] == group and len(layer[0]) != count:
                    self.version = object()
                    self._layers[index] = tuple(_resized(tensor, count, occupied) for tensor in layer)


def _resized(old: Tensor, count: int, occupied: int) -> Tensor:
    """Only the entries up to the last that holds something are copied, so that the other pages stay untouched."""
    new = mmap_empty((count, *old.shape[1:]), old.dtype, old.device)
    new[:occupied] = old[:occupied]
    if old.is_cuda:  # its memory goes back to the stream that made it, which need not be this one
        old.record_stream(torch.cuda.current_stream(old.device))
    return new

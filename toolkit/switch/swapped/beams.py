"""The beams of one input share its encoder's output. So its keys and values are made and read once, and never moved."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import ref

import torch
from torch import Tensor

from graphswitch.eager.cpu import checksums
from graphswitch.models.internals import DynamicLayer
from graphswitch.ops.runtime.torch_internals import write_count

T = TypeVar("T")


class Beams:
    """One beam search, and the tensors in which each input's rows are known to be equal."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._shared: dict[int, tuple[ref[Tensor], int]] = {}  # by id, with the count of writes

    def are_equal_in(self, tensor: Tensor) -> bool:
        known = self._shared.get(id(tensor))
        return known is not None and known[0]() is tensor and known[1] == _writes(tensor)

    def note_equal(self, tensors: Iterable[Tensor]) -> None:
        self._shared |= {id(tensor): (ref(tensor), _writes(tensor)) for tensor in tensors}

    def compare(self, tensor: Any) -> bool:
        """Whether the beams' rows are equal. If so, that is remembered."""
        if type(tensor) is not Tensor or not tensor.is_cpu or tensor.ndim < 3 or len(tensor) % self.count:
            return False
        if not self.are_equal_in(tensor):
            sums = checksums(list(tensor.unbind())) if tensor.stride(0) == max(tensor.stride()) else []
            if not sums or any(each != sums[row - row % self.count] for row, each in enumerate(sums)):
                return False
            self.note_equal([tensor])
        return True

    def reorder(self, cache: Any, order: Tensor, in_place: bool) -> bool:
        """As an encoder-decoder cache's `reorder_cache`, if the encoder's part of it would not change."""
        own, crossed = cache.self_attention_cache, cache.cross_attention_cache
        if any(type(layer) is not DynamicLayer for layer in (*own.layers, *crossed.layers)):
            return False
        inputs = torch.arange(len(order), device=order.device) // self.count
        sources = [each for layer in crossed.layers for each in (layer.keys, layer.values) if each is not None]
        if not (torch.equal(order // self.count, inputs) and all(map(self.compare, sources))):
            return False
        if not in_place:
            own.reorder_cache(order)
            return True
        for layer in own.layers:
            for each in (layer.keys, layer.values):
                each.copy_(each.index_select(0, order))
        return True


_current: ContextVar[Beams | None] = ContextVar("graphswitch_beams", default=None)
current_beams = _current.get


def with_beams(count: int, encoder_outputs: Any, run: Callable[[], T]) -> T:
    beams = Beams(count)
    if encoder_outputs is not None:
        beams.compare(encoder_outputs[0])
    before = _current.get()
    try:
        _current.set(beams)
        return run()
    finally:
        _current.set(before)


def sharing(*tensors: Tensor) -> int:
    """How many rows in a run are known to be equal, in all of these tensors."""
    beams = _current.get()
    return beams.count if beams is not None and all(map(beams.are_equal_in, tensors)) else 1


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)

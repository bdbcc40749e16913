"""The paged keys and values of one model."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from graphswitch.graphs.cuda import Turns
from graphswitch.models.decoder import Decoder, LayerCache

from .blocks import BlockPool
from .request import FOREVER

BLOCK_SIZE = 32
_LEAST_TOKENS = 4096  # growth drops the captured steps, and pages that are never touched cost nothing


def _geometry(decoder: Decoder) -> tuple[object, ...]:
    return (
        len(decoder.layers),
        decoder.kv_heads,
        decoder.head_dim,
        decoder.embedding.dtype,
        decoder.embedding.device,
    )


def block_bytes(decoder: Decoder, block_size: int) -> int:
    return 2 * len(decoder.layers) * decoder.kv_heads * decoder.head_dim * block_size * decoder.embedding.itemsize


class KVCache:
    """Storage for a pool of blocks. It holds nothing derived from the weights once its blocks are released."""

    def __init__(self, decoder: Decoder, block_size: int = BLOCK_SIZE, limit: int = FOREVER) -> None:
        self.pool = BlockPool(limit)
        self.block_size = block_size
        self.least_blocks = min(max(_LEAST_TOKENS // block_size, 1), limit)
        self.version = object()  # replaced whenever the tensors move
        self._geometry = _geometry(decoder)
        self._blocks = 0  # that every layer has room for
        self._lock = threading.RLock()
        device = decoder.embedding.device
        self._turn: Callable[[], Any] = Turns(device).take if device.type == "cuda" else nullcontext
        keys = decoder.embedding.new_empty(0, decoder.kv_heads, decoder.head_dim, block_size)
        self._layers: list[LayerCache] = [(keys, keys.mT)] * len(decoder.layers)

    def suits(self, decoder: Decoder) -> bool:
        return self._geometry == _geometry(decoder)

    @contextmanager
    def locked(self) -> Iterator[Sequence[LayerCache]]:
        """Each layer's tensors, grown to hold the whole pool. They do not move until the block ends."""
        with self._lock, self._turn():
            capacity = max(self.pool.capacity, self.least_blocks)
            if self._blocks < capacity:
                self.version = object()
                for index, (keys, values) in enumerate(self._layers):  # one at a time, so the peak stays low
                    self._layers[index] = _grown(keys, capacity), _grown(values, capacity)
                self._blocks = capacity
            yield self._layers

    def read(self, blocks: Sequence[int], length: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Copies of one sequence's keys and values, as [kv_heads, length, head_dim] for each layer."""
        for index in range(len(self._layers)):
            with self.locked() as layers:
                keys, values = (tensor[list(blocks)] for tensor in layers[index])
            yield (
                keys.permute(1, 0, 3, 2).flatten(1, 2)[:, :length],
                values.transpose(0, 1).flatten(1, 2)[:, :length],
            )


def _grown(old: Tensor, blocks: int) -> Tensor:
    with torch.inference_mode(False):  # later calls, outside inference mode, must be able to write it
        new = torch.empty(blocks, *old.shape[1:], dtype=old.dtype, device=old.device)
        new[: len(old)] = old
    if old.is_cuda:  # its memory goes back to the stream that made it, which need not be this one
        old.record_stream(torch.cuda.current_stream(old.device))
    return new

"""The cache that `generate` hands back."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from graphswitch.engine.kv_cache import KVCache
from graphswitch.engine.request import Request


class PagedCache(DynamicCache):
    """A `DynamicCache` that shares a call's blocks until its tensors are first read, and is an ordinary one after.

    It stays valid after the scope closes and after the model is gone. Padding holds zeros.
    """

    def __init__(self, source: KVCache, requests: Sequence[Request], prompt_mask: Tensor) -> None:
        super().__init__()
        generated = requests[0].computed - requests[0].prompt_len
        self._mask = torch.cat([prompt_mask, prompt_mask.new_ones(len(requests), generated)], dim=1)
        self._rows = [(list(request.blocks), request.computed) for request in requests]
        self._source: KVCache | None = source
        blocks = [block for request in requests for block in request.blocks]
        source.pool.retain(blocks)
        self._release = weakref.finalize(self, source.pool.release, blocks)

    @property
    def layers(self) -> list[Any]:
        if self._source is not None:
            by_layer = zip(*(self._source.read(blocks, length) for blocks, length in self._rows), strict=True)
            self.layers = DynamicCache(
                (self._padded([keys for keys, _ in rows]), self._padded([values for _, values in rows]))
                for rows in by_layer
            ).layers
        return self._layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._layers, self._source = layers, None
        if release := vars(self).pop("_release", None):
            release()

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._source is not None and layer_idx == 0:
            return self._mask.shape[1]
        return super().get_seq_length(layer_idx)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are plain `DynamicCache`s, which load without graphswitch."""
        return DynamicCache, (), {"layers": self.layers}

    def _padded(self, rows: list[Tensor]) -> Tensor:
        """Rows [kv_heads, length, head_dim] to [rows, kv_heads, width, head_dim]."""
        kv_heads, _, head_dim = rows[0].shape
        padded = rows[0].new_zeros(len(rows), kv_heads, self._mask.shape[1], head_dim)
        for index, row in enumerate(rows):
            padded[index, :, self._mask[index]] = row
        return padded

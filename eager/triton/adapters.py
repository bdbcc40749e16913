"""Two thin float32 matmuls for each adapter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphswitch.ops import Dense, LowRank

from .matmul import triton_matmul
from .splitting import FEW_TOKENS


def variant(y: Tensor, x: Tensor, *_: object) -> bool:
    return len(x) <= FEW_TOKENS


def add_low_rank(y: Tensor, x: Tensor, adapters: Sequence[LowRank]) -> None:
    """Nothing is added until every matmul has run, so that a failure leaves y as it was."""
    adapters = [adapter for adapter in adapters if len(adapter.down)]
    updates = [_linear(_linear(x.float(), adapter.down), adapter.up) for adapter in adapters]
    for adapter, update in zip(adapters, updates, strict=True):
        part = y[:, adapter.column : adapter.column + len(adapter.up)]
        torch.add(part, update, alpha=adapter.scale, out=part)


def _linear(x: Tensor, matrix: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(matrix))
    triton_matmul(out, x, [Dense(matrix.float())])
    return out

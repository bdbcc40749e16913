"""Two thin float32 products for each adapter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphswitch.ops import LowRank

from .matmul import own_product


def add_low_rank(y: Tensor, x: Tensor, adapters: Sequence[LowRank]) -> None:
    for down, up, scale, column in adapters:
        if len(x) and len(up) and len(down):
            narrow, wide = (x.new_empty(len(x), len(matrix), dtype=torch.float32) for matrix in (down, up))
            own_product(narrow, x.float(), down.float(), None)
            own_product(wide, narrow, up.float(), None)
            part = y[:, column : column + len(up)]
            torch.add(part, wide, alpha=scale, out=part)

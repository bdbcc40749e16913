"""Two thin float32 products for each adapter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphswitch.ops import Dense, LowRank

from .matmul import own_product
from .splitting import FEW_TOKENS


def variant(y: Tensor, x: Tensor, *_: object) -> bool:
    return len(x) <= FEW_TOKENS


def add_low_rank(y: Tensor, x: Tensor, adapters: Sequence[LowRank]) -> None:
    """Nothing is added until every product has been made, so that a failure leaves y as it was."""
    products = [(each, _product(_product(x.float(), each.down), each.up)) for each in adapters if len(each.down)]
    for (_, up, scale, column), product in products:
        part = y[:, column : column + len(up)]
        torch.add(part, product, alpha=scale, out=part)


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    own_product(out := x.new_empty(len(x), len(matrix)), x, [Dense(matrix.float())])
    return out

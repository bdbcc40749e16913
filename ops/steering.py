"""Changes to the logits that a request asks for: a grammar's mask, and biases."""

from typing import Any

import torch
from torch import Tensor

from .penalties import check_vocabulary
from .runtime.draw import Draw
from .runtime.integers import ceil_div
from .runtime.registry import op


@op(
    shapes={
        "logits": "float32[rows, vocab]",
        "masks": "uint8[rows, bytes]",
        "bias_ids": "int64[rows, count]",
        "biases": "float32[rows, count]",
    },
    exact=True,
    invariant_over="rows",
)
def steer_logits(logits: Tensor, masks: Tensor, bias_ids: Tensor, biases: Tensor) -> Tensor:
    """New logits, with each bias added at its id, and with -inf for each token whose bit in the mask is 0.

    Token t has bit t % 8 of byte t // 8, and masks with no bytes allow all. A row's ids are distinct, and those outside
    the vocabulary are padding.
    """
    vocab = logits.shape[1]
    # Padding ids go to an extra column, which is then dropped.
    columns = bias_ids.where((bias_ids >= 0) & (bias_ids < vocab), vocab)
    x = torch.cat([logits, logits[:, :1]], dim=1).scatter_add(1, columns, biases)[:, :vocab]
    if not masks.shape[1]:
        return x.clone()
    token = torch.arange(vocab, device=logits.device)
    bits = (masks[:, token // 8] >> (token % 8)) & 1
    return x.masked_fill(bits == 0, -torch.inf)


@steer_logits.check
def _check(logits: Tensor, masks: Tensor, *_: Any) -> None:
    check_vocabulary(logits)
    if 0 < 8 * masks.shape[1] < logits.shape[1]:
        raise ValueError(f"masks has {8 * masks.shape[1]} bits in a row, but there are {logits.shape[1]} tokens")


@steer_logits.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    rows, vocab = draw.size(0, 5), draw.size(1, draw.choice([20, 1500]))
    ids = draw.permutation(vocab + 2)[: draw.size(0, 9)] - 1
    masks = draw.integers(rows, draw.choice([ceil_div(vocab, 8) + draw.size(0, 3), 0]), low=0, end=256)
    return {
        "logits": draw.floats(rows, vocab, dtype=torch.float32),
        "masks": draw.place(masks.to(torch.uint8)),
        "bias_ids": draw.place(ids.repeat(rows, 1)),
        "biases": draw.floats(rows, len(ids), dtype=torch.float32),
    }

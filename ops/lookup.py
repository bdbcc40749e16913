"""Token ids to vectors, and to other ids."""

from typing import Any

from torch import Tensor

from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range


@op(
    shapes={
        "token_ids": "int64[tokens]",
        "table": "T[vocab, hidden]",
        "positions": "int64[tokens]",
        "position_table": "T[context, hidden]",
    },
    exact=True,
    invariant_over="tokens",
)
def embedding(
    token_ids: Tensor, table: Tensor, positions: Tensor | None = None, position_table: Tensor | None = None
) -> Tensor:
    """Each token's row of table, plus its position's row if learned positions are given.

    The result is float32: it starts the residual stream, which is never rounded to the model's dtype.
    """
    x = table[token_ids].float()
    if positions is None or position_table is None:
        return x
    return x + position_table[positions].float()


@embedding.check
def _check(token_ids: Tensor, table: Tensor, positions: Tensor | None, position_table: Tensor | None) -> None:
    check_range("token_ids", token_ids, 0, len(table))
    if positions is not None and position_table is not None:
        check_range("positions", positions, 0, len(position_table))
    elif positions is not None or position_table is not None:
        raise ValueError("give both positions and position_table, or neither")


@embedding.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    tokens, vocab, hidden = draw.size(0, 9), draw.size(1, 20), draw.size(1, 70)
    arguments = {"token_ids": draw.integers(tokens, low=0, end=vocab), "table": draw.floats(vocab, hidden)}
    if draw.flag():
        arguments |= {
            "positions": draw.integers(tokens, low=0, end=7),
            "position_table": draw.floats(7, hidden),
        }
    return arguments


@op(shapes={"token_ids": "int64[tokens]"}, exact=True, invariant_over="tokens")
def replace_token(token_ids: Tensor, old: int, new: int) -> Tensor:
    """A copy with one id in place of another."""
    return token_ids.masked_fill(token_ids == old, new)


@replace_token.inputs
def _replacing_inputs(draw: Draw) -> dict[str, Any]:
    return {"token_ids": draw.integers(draw.size(0, 300), low=0, end=5), "old": draw.size(0, 5), "new": draw.size(0, 9)}

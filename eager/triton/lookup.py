"""One program for each run of a token's columns. An index out of range gives NaN."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import cdiv, program, run_of, warps_for, widened

_RUN = 1024


@triton.jit
def _row(
    table: tl.tensor, strides: tl.tuple, rows: tl.tensor, index: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    is_valid = (index >= 0) & (index < rows)
    return tl.where(
        is_valid, widened(table + index * strides[0] + column * strides[1], inside & is_valid), float("nan")
    )


@triton.jit
def _embed(
    out: tl.tensor, token_ids: tl.tensor, table: tl.tensor, table_strides: tl.tuple, vocab: tl.tensor,
    positions: tl.tensor, position_table: tl.tensor, position_strides: tl.tuple, context: tl.tensor,
    HIDDEN: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program(0), run_of(program(1), RUN)
    inside = column < HIDDEN
    x = _row(table, table_strides, vocab, tl.load(token_ids + token), column, inside)
    if positions is not None:
        x += _row(position_table, position_strides, context, tl.load(positions + token), column, inside)
    tl.store(out + token * HIDDEN + column, x, inside)


def embedding(token_ids: Tensor, table: Tensor, positions: Tensor | None, position_table: Tensor | None) -> Tensor:
    out = table.new_empty(len(token_ids), table.shape[1], dtype=torch.float32)
    if out.numel():
        second = table if position_table is None else position_table
        _embed[len(out), cdiv(out.shape[1], _RUN)](
            out, token_ids.contiguous(), table, table.stride(), len(table),
            None if positions is None else positions.contiguous(), second, second.stride(), len(second),
            out.shape[1], _RUN, num_warps=warps_for(_RUN),
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["old", "new", "tokens"])
def _replace(
    out: tl.tensor, ids: tl.tensor, old: tl.tensor, new: tl.tensor, tokens: tl.tensor, RUN: tl.constexpr
) -> None:  # fmt: skip
    token = run_of(program(0), RUN)
    id_ = tl.load(ids + token, token < tokens, 0)
    tl.store(out + token, tl.where(id_ == old, new, id_), token < tokens)


def replace_token(token_ids: Tensor, old: int, new: int) -> Tensor:
    out = token_ids.new_empty(len(token_ids))
    if len(out):
        _replace[(cdiv(len(out), 128),)](out, token_ids.contiguous(), old, new, len(out), 128)
    return out

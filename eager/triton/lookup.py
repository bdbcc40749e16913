"""One program for each block of a token's columns. An index out of range gives NaN."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import ceil_div

from .tiles import contiguous, load_f32, program_id, tile_range, warps_for

_BLOCK = 1024


@triton.jit
def _row(
    table: tl.tensor, strides: tl.tuple, rows: tl.tensor, index: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    is_valid = (index >= 0) & (index < rows)
    return tl.where(is_valid, load_f32(table + index * strides[0] + column * strides[1], mask & is_valid), float("nan"))


@Launchable
@triton.jit
def _embed(
    out: tl.tensor, token_ids: tl.tensor, table: tl.tensor, table_strides: tl.tuple, vocab: tl.tensor,
    positions: tl.tensor, position_table: tl.tensor, position_strides: tl.tuple, context: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program_id(0), tile_range(program_id(1), BLOCK)
    mask = column < HIDDEN
    x = _row(table, table_strides, vocab, tl.load(token_ids + token), column, mask)
    if positions is not None:
        x += _row(position_table, position_strides, context, tl.load(positions + token), column, mask)
    tl.store(out + token * HIDDEN + column, x, mask)


def embedding(token_ids: Tensor, table: Tensor, positions: Tensor | None, position_table: Tensor | None) -> Tensor:
    out = table.new_empty(len(token_ids), table.shape[1], dtype=torch.float32)
    if out.numel():
        second = table if position_table is None else position_table
        _embed[len(out), ceil_div(out.shape[1], _BLOCK)](
            out, token_ids.contiguous(), table, table.stride(), len(table),
            contiguous(positions), second, second.stride(), len(second),
            out.shape[1], _BLOCK, num_warps=warps_for(_BLOCK),
        )  # fmt: skip
    return out


@Launchable
@triton.jit(do_not_specialize=["old", "new", "tokens"])
def _replace(
    out: tl.tensor, ids: tl.tensor, old: tl.tensor, new: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    token = tile_range(program_id(0), BLOCK)
    id_ = tl.load(ids + token, token < tokens, 0)
    tl.store(out + token, tl.where(id_ == old, new, id_), token < tokens)


def replace_token(token_ids: Tensor, old: int, new: int) -> Tensor:
    out = token_ids.new_empty(len(token_ids))
    if len(out):
        _replace[(ceil_div(len(out), 128),)](out, token_ids.contiguous(), old, new, len(out), 128)
    return out

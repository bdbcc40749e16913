"""Two thin float32 matmuls for each adapter. Where rows choose their own, a program takes one token."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops import Dense, LowRank, RoutedLowRank
from graphswitch.ops.runtime.integers import ceil_div

from .matmul import triton_matmul
from .splitting import FEW_TOKENS
from .tiles import find_row, load_f32, program_id, tile_range

_RANK_SHARES, _INPUTS, _OUTPUTS = 8, 1024, 256  # programs for a token's ranks; and the widths of the two tiles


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


@triton.jit
def _ranks_of(
    token: tl.tensor, spans: tl.tensor, choices: tl.tensor, starts: tl.tensor, rows: tl.tensor,
    CHOICES: tl.constexpr, RANKS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The token's choice, and the first and the end of its ranks."""
    choice = tl.load(choices + find_row(token, starts, rows, 1, None))
    has_one = (choice >= 0) & (choice < CHOICES) & (token < tl.load(starts + rows))
    first, end = tl.load(spans + 2 * choice, has_one, 0), tl.load(spans + 2 * choice + 1, has_one, 0)
    return choice, tl.maximum(first, 0), tl.minimum(end, RANKS)


@Launchable
@triton.jit(do_not_specialize=["rows"])
def _routed_down(
    low_rank: tl.tensor, x: tl.tensor, x_strides: tl.tuple, down: tl.tensor, down_strides: tl.tuple, spans: tl.tensor,
    choices: tl.tensor, starts: tl.tensor, rows: tl.tensor, CHOICES: tl.constexpr, RANKS: tl.constexpr,
    INPUTS: tl.constexpr, SHARES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token = program_id(0)
    _, first, end = _ranks_of(token, spans, choices, starts, rows, CHOICES, RANKS)
    rank = first + program_id(1)
    while rank < end:
        acc = tl.zeros((WIDTH,), tl.float32)
        for step in range(tl.cdiv(INPUTS, WIDTH)):
            k = tile_range(step, WIDTH)
            inputs = load_f32(x + token * x_strides[0] + k * x_strides[1], k < INPUTS)
            acc += inputs * load_f32(down + rank * down_strides[0] + k * down_strides[1], k < INPUTS)
        tl.store(low_rank + token * RANKS + rank, tl.sum(acc))
        rank += SHARES


@Launchable
@triton.jit(do_not_specialize=["rows"])
def _routed_up(
    y: tl.tensor, y_strides: tl.tuple, low_rank: tl.tensor, up: tl.tensor, up_strides: tl.tuple, scales: tl.tensor,
    spans: tl.tensor, choices: tl.tensor, starts: tl.tensor, rows: tl.tensor, CHOICES: tl.constexpr,
    RANKS: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, column = program_id(0), tile_range(program_id(1), WIDTH)
    choice, rank, end = _ranks_of(token, spans, choices, starts, rows, CHOICES, RANKS)
    if rank < end:
        acc, mask = tl.zeros((WIDTH,), tl.float32), column < OUTPUTS
        while rank < end:
            weights = load_f32(up + column * up_strides[0] + rank * up_strides[1], mask)
            acc += tl.load(low_rank + token * RANKS + rank) * weights
            rank += 1
        out = y + token * y_strides[0] + column * y_strides[1]
        tl.store(out, load_f32(out, mask) + tl.load(scales + choice) * acc, mask)


def add_routed_low_rank(
    y: Tensor, x: Tensor, adapters: Sequence[RoutedLowRank], choices: Tensor, query_starts: Tensor
) -> None:
    rows = choices.contiguous(), query_starts.contiguous(), len(choices)
    for down, up, spans, scales, column in adapters:
        if not (len(x) and up.numel()):
            continue
        low_rank, part = x.new_empty(len(x), len(down), dtype=torch.float32), y[:, column : column + len(up)]
        routes = spans.contiguous(), *rows, len(spans), len(down)
        _routed_down[len(x), _RANK_SHARES](
            low_rank, x, x.stride(), down, down.stride(), *routes, x.shape[1], _RANK_SHARES, _INPUTS, num_warps=4
        )
        _routed_up[len(x), ceil_div(len(up), _OUTPUTS)](
            part, part.stride(), low_rank, up, up.stride(), scales.contiguous(), *routes, len(up), _OUTPUTS, num_warps=2
        )

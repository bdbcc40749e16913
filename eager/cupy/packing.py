from torch import Tensor

from .launch import launch, slices_of, threads_for


def pack_tokens(
    history: Tensor, computed: Tensor, query_lens: Tensor, block_tables: Tensor, block_size: int, tokens: int
) -> tuple[Tensor, ...]:
    rows = len(history)
    packed = tuple(history.new_empty(size) for size in (tokens, tokens, tokens, rows + 1, rows))
    inputs = history, computed, query_lens, block_tables
    launch("packing", "pack_tokens", (rows + 1,), 128, *packed, *inputs, block_size)
    return packed


def last_tokens(x: Tensor, query_starts: Tensor) -> Tensor:
    out = x.new_empty(len(query_starts) - 1, x.shape[1])
    launch("packing", "last_tokens", slices_of(out), threads_for(x.shape[1]), out, x, query_starts)
    return out

"""The one builder of a step's fields, for requests and for direct calls.

The host writes a row for each sequence, and ops pack the rows' tokens into a step. So a captured step can advance the
rows in place, and run again with no help from the host.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.protocol import ModelSpec
from graphswitch.models.step import Step, StepMedia
from graphswitch.ops.runtime.integers import ceil_div

from .kv.kv_cache import KVCache
from .mirror import Field, Mirror
from .request import KVState


class Rows(NamedTuple):
    """Each row's tokens, and their places in the cache. A padding row has no query, so it writes nothing."""

    history: Tensor  # [rows, length]
    lengths: Tensor
    prompt_lens: Tensor
    computed: Tensor
    query_lens: Tensor  # how many tokens the step computes, after the first `computed`
    block_tables: Tensor  # [rows, width]
    adapters: Tensor
    # These three have no columns unless they are needed.
    window_tables: Tensor  # [rows, width]
    state_slots: Tensor  # [rows, 2]: the recurrent state to read, and the one to write
    positions: Tensor  # [rows, 1]: of a decoding row's token, where that may differ from its index


def build_step(rows: Rows, spec: ModelSpec, block_size: int, tokens: int, media: StepMedia | None = None) -> Step:
    """Pack the rows' queries into `tokens` places."""

    def pack(tables: Tensor) -> tuple[Tensor, ...]:
        return ops.pack_tokens(rows.history, rows.computed, rows.query_lens, tables, block_size, tokens)

    token_ids, positions, slot_mapping, query_starts, seq_lens = pack(rows.block_tables)
    window_slots = window_tables = None
    if rows.window_tables.shape[1]:
        window_tables = rows.window_tables
        _, _, window_slots, _, _ = pack(window_tables)
    if rows.positions.shape[1] and tokens == len(rows.positions):
        positions = rows.positions[:, 0]
    return Step(
        token_ids=token_ids,
        positions=positions,
        slot_mapping=slot_mapping,
        query_starts=query_starts,
        seq_lens=seq_lens,
        block_tables=rows.block_tables,
        prompt_lens=rows.prompt_lens if spec.recomputes_past is None else rows.lengths,
        state_slots=rows.state_slots if rows.state_slots.shape[1] else None,
        window_slots=window_slots,
        window_tables=window_tables,
        media=media,
        adapters=rows.adapters,
    )


class RowBuffers(Mirror):
    """Memory for `Rows` and for any `more` fields, which stays in place. Without a cache, it is for sampling alone."""

    def __init__(
        self,
        rows: int,
        history: int,
        device: torch.device,
        cache: KVCache | None,
        has_positions: bool,
        more: Mapping[str, Field] | None = None,
    ) -> None:
        self._windows = None if cache is None else cache.windows
        self._has_states = cache is not None and cache.states is not None
        self._width = 0 if cache is None else ceil_div(history, cache.block_size)
        fields = {
            "history": Field((history,), padding=None),
            "lengths": Field(),
            "prompt_lens": Field(),
            "computed": Field(),
            "query_lens": Field(),
            "block_tables": Field((self._width,), padding=-1),
            "adapters": Field(padding=-1),
            "window_tables": Field((0 if self._windows is None else self._width,), padding=-1),
            "state_slots": Field((2 if self._has_states else 0,), padding=-1),
            "positions": Field((1 if has_positions else 0,)),
        }
        super().__init__({**fields, **(more or {})}, rows, device)
        self._views: dict[int, Rows] = {}

    def rows(self, count: int) -> Rows:
        """A view of the first rows."""
        if count not in self._views:
            self._views[count] = Rows._make(self.tensors[name][:count] for name in Rows._fields)
        return self._views[count]

    def write_tokens(self, row: int, start: int, token_ids: Any) -> None:
        end = start + len(token_ids)
        self.host["history"][row, start:end] = token_ids
        self.mark("history", row, range(start, end))

    def write_query(self, row: int, kv: KVState, start: int, count: int) -> None:
        """Have the row compute that many of a sequence's tokens. The cache must have been prepared for them."""
        self.write(row, computed=start, query_lens=count)
        self.write_block_table(row, kv)
        if self._windows is not None:
            self.write_lists(row, window_tables=self._windows.table(kv.blocks[: self._width]))
        if self._has_states and count:
            self.write(row, state_slots=(kv.states[start].index if start else -1, kv.states[start + count].index))
        elif self._has_states:
            self.write(row, state_slots=-1)

    def write_block_table(self, row: int, kv: KVState) -> None:
        self.write_lists(row, block_tables=kv.blocks[: self._width])

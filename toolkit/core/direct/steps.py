"""The steps of a direct call that need no scheduler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphswitch.core.core import EngineCore
from graphswitch.core.kv.kv_cache import Query
from graphswitch.core.kv.pages import Pages
from graphswitch.core.media import Array, Media, Span, step_media
from graphswitch.core.request import KVState
from graphswitch.core.step_builder import RowBuffers, Rows, build_step
from graphswitch.core.step_sizes import step_sizes
from graphswitch.models.forward.decoder import Forward
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.protocol import NO_ADAPTER, Adapter
from graphswitch.models.step import LayerCache, Step
from graphswitch.ops.runtime.scope import active_scope

_MASKED_ROWS, _MASKED_ROWS_IN_REFERENCE = 512, 8  # attention's definition pairs every token with every row's keys


class DirectInputs(NamedTuple):
    """New columns [rows, columns], after those that the pages hold."""

    token_ids: Array  # or indices into `vectors`
    positions: Array
    mask: Array
    vectors: Tensor | None = None
    media: Sequence[Media | None] = ()  # each row's, by the numbers of its real tokens
    keeps_windows: bool = False
    adapters: Sequence[Adapter] = ()  # each row's, if the model has routed ones

    def adapter_of(self, row: int) -> Adapter:
        return self.adapters[row] if self.adapters else NO_ADAPTER


class Scored(NamedTuple):
    logits: Tensor  # [rows, kept columns, vocab], in the model's dtype; or the final hidden states
    hidden: list[Tensor]  # each layer's input and then the final states, if asked for
    pages: Pages


class DirectSteps:
    """The steps of one call. It is made in the core's turn, and each step takes a turn, so other callers get theirs.

    A token is known by its index in the flattened inputs.
    """

    def __init__(
        self, core: EngineCore, model: LoadedModel, pages: Pages, inputs: DirectInputs, computed: Sequence[KVState] = ()
    ) -> None:
        """If the rows' real tokens have been `computed`, only the masked ones are left."""
        if not inputs.keeps_windows:
            pages.free_passed()
        self._core, self._model, self._inputs, self._cache = core, model, inputs, core.cache
        self._pages = pages.grown(inputs.mask, [kv.blocks for kv in computed] or None)
        self._sequences = list(map(replace, computed)) or pages.kv_states(self._pages.blocks, inputs.keeps_windows)
        self._columns = inputs.mask.shape[1]
        self._token_ids, self._positions = inputs.token_ids.ravel(), inputs.positions.ravel()
        self._rope_lengths = inputs.positions.max(1) + 1  # stock's RoPE scaling goes by the highest position

    def finished_pages(self) -> Pages:
        self._pages.states = [kv.states.get(kv.computed) for kv in self._sequences]
        return self._pages

    def decode(self, has_head: bool) -> Tensor:
        """One real token in each row, which can be captured. Returns the logits, or else the hidden states."""
        runner, model, count = self._core.runner, self._model, len(self._sequences)
        bucket_rows = runner.bucket_rows(model, count)
        all_rows = bucket_rows or count
        buffers = self._load({row: np.array([row]) for row in range(count)}, all_rows)
        rows = buffers.rows(all_rows)

        def work(forward: Forward, layers: Sequence[LayerCache]) -> Tensor:
            step = self._build(rows, all_rows)
            return forward(step, layers).logits if has_head else forward.hidden(step, layers)

        if bucket_rows is not None:
            result = runner.run_bucket(model, (buffers, all_rows), rows, has_head, work)
        else:
            result = runner.run(model, work)
        return result[:count].to(model.spec.dtype, copy=True)

    def hidden_states(self, all_layers: bool, real: Tensor | None = None) -> list[Tensor]:
        """As [rows, columns, hidden]: with `all_layers` each layer's input, and then the final states.

        `real` has the final states of the real tokens, if those have been computed.
        """
        if real is None:
            outputs = [self._run(self._real_step, tokens, all_layers) for tokens in self._real_chunks()]
        else:
            outputs = [[real]]
        masked = list(self._masked_chunks())
        outputs += [self._run(self._masked_step, tokens, all_layers) for tokens in masked]
        joined = [torch.cat(parts) for parts in zip(*outputs, strict=True)]
        if masked:
            order = self._on_device(np.concatenate([np.flatnonzero(self._inputs.mask), *masked]).argsort())
            joined = [states[order] for states in joined]
        return [states.unflatten(0, self._inputs.mask.shape) for states in joined]

    def store_padding(self) -> None:
        """Only write the masked tokens' keys and values, which a caller's cache shows as stock's does."""
        for tokens in self._masked_chunks():
            self._run(self._masked_step, tokens, all_layers=False)

    def _run(self, make_step: Callable[[Array], Step], tokens: Array, all_layers: bool) -> list[Tensor]:
        def work(step: Step, forward: Forward, layers: Sequence[LayerCache]) -> list[Tensor]:
            layer_inputs: list[Tensor] = []
            final = forward.hidden(step, layers, self._inputs.vectors, layer_inputs if all_layers else None)
            return [*layer_inputs, final]

        return self._core.in_turn(lambda: self._core.runner.run(self._model, partial(work, make_step(tokens))))

    def _real_chunks(self) -> Iterator[Array]:
        tokens = np.flatnonzero(self._inputs.mask)
        size = max(step_sizes(self._cache.device).prefill_tokens, len(self._sequences))
        if any(media and media.ahead is not None for media in self._inputs.media):  # an image's tokens see each other
            size = self._inputs.mask.size
        for start in range(0, len(tokens), size):
            yield tokens[start : start + size]

    def _masked_chunks(self) -> Iterator[Array]:
        """Tokens that see nothing come last, since a step takes them as padding."""
        if self._inputs.mask.all():
            return
        tokens, scope = np.flatnonzero(~self._inputs.mask), active_scope()
        tokens = tokens[np.argsort(self._real_before()[tokens] == 0, kind="stable")]
        size = _MASKED_ROWS if scope is not None and scope.is_fast else _MASKED_ROWS_IN_REFERENCE
        for start in range(0, len(tokens), size):
            yield tokens[start : start + size]

    def _real_step(self, tokens: Array) -> Step:
        owners, firsts = np.unique(tokens // self._columns, return_index=True)
        by_row = dict(zip(owners.tolist(), np.split(tokens, firsts[1:]), strict=True))
        spans = []
        if self._inputs.media:
            for row, own in by_row.items():
                start = self._sequences[row].computed
                spans.append(Span(self._inputs.media[row], start, start + len(own)))
        step = self._build(self._load(by_row, len(by_row)).rows(len(by_row)), len(tokens))
        positions = self._positions[tokens]
        media = step_media(spans, positions) if any(span.media for span in spans) else None
        return step._replace(positions=self._on_device(positions), media=media)

    def _masked_step(self, tokens: Array) -> Step:
        """As in stock, a masked token sees the real ones before it, and none sees it.

        So it takes the place of the last real token before it in a copy of its row, and is written to a spare slot.
        """
        slots = self._pages.spare[:, -self._columns :].ravel()[tokens]
        window_slots = None
        if self._cache.windows is not None:
            self._cache.windows.cover((slots // self._cache.block_size).tolist())
            window_slots = self._on_device(self._cache.window_slots(slots))
        count, seen = len(self._sequences), self._real_before()[tokens]
        whole = self._load(dict.fromkeys(range(count), tokens[:0]), count).rows(count)
        owners = self._on_device(tokens // self._columns)
        rows = Rows(whole.history[:1].expand(len(tokens), -1), *(field[owners] for field in whole[1:]))._replace(
            computed=self._on_device(np.maximum(seen - 1, 0)), query_lens=self._on_device(np.minimum(seen, 1))
        )
        return self._build(rows, len(tokens))._replace(
            token_ids=self._on_device(self._token_ids[tokens]),
            positions=self._on_device(self._positions[tokens]),
            slot_mapping=self._on_device(slots),
            window_slots=window_slots,
        )

    def _load(self, by_row: Mapping[int, Array], all_rows: int) -> RowBuffers:
        """Write a row for each of those sequences, to compute those tokens, and then padding."""
        self._cache.prepare([Query(self._sequences[row], len(own)) for row, own in by_row.items() if len(own)])
        buffers = self._core.runner.direct_rows(all_rows, max(self._pages.lengths))
        for index, (row, own) in enumerate(by_row.items()):
            kv, length = self._sequences[row], self._rope_lengths[row]
            buffers.write_tokens(index, kv.computed, self._token_ids[own])
            buffers.write_query(index, kv, kv.computed, len(own))
            buffers.write(
                index,
                lengths=length,
                prompt_lens=length,
                positions=self._positions[own[0]] if len(own) else 0,
                adapters=self._inputs.adapter_of(row).choice,
            )
            kv.computed += len(own)
        for index in range(len(by_row), all_rows):
            buffers.write_padding(index)
        buffers.upload()
        return buffers

    def _build(self, rows: Rows, tokens: int) -> Step:
        return build_step(rows, self._model.spec, self._cache.block_size, tokens)

    def _real_before(self) -> Array:
        """For each token, how many real ones its row has up to it."""
        counts: Array = self._pages.mask.cumsum(1)[:, -self._columns :].ravel()
        return counts

    def _on_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._cache.device)

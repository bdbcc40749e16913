"""A forward pass over a padded batch that the caller has chosen: for scoring, hand-written loops and beams."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphswitch.graphs.runner import padded_rows
from graphswitch.models.forward.decoder import Forward
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.step import LayerCache, Step
from graphswitch.ops.runtime.scope import active_scope

from .core import EngineCore
from .kv.pages import Pages
from .media import Array, Media, step_media
from .model_runner import ModelRunner, Work
from .request import StateSlot
from .step_sizes import step_sizes

_LOGIT_ROWS = 512  # at a time, since they are made in float32
_MASKED_ROWS, _MASKED_ROWS_IN_REFERENCE = 512, 8  # attention's definition pairs every token with every row's keys


class Rows(NamedTuple):
    """New columns [rows, columns], after those that the pages hold."""

    token_ids: Array  # or indices into `vectors`
    positions: Array
    mask: Array
    vectors: Tensor | None = None
    media: Sequence[Media | None] = ()  # each row's, by the numbers of its real tokens
    keeps_windows: bool = False


class _Chunk(NamedTuple):
    picked: Array  # the flat indices of its tokens
    fields: list[Array]  # the first seven of its step
    owners: Array  # the batch's row for each of its own
    is_masked: bool = False


class Scored(NamedTuple):
    logits: Tensor  # [rows, kept columns, vocab], in the model's dtype; or the final hidden states
    hidden: list[Tensor]  # each layer's input and then the final states, if asked for
    pages: Pages


def score_rows(
    core: EngineCore, model: LoadedModel, pages: Pages, rows: Rows, kept: slice | Tensor | None, all_layers: bool
) -> Scored:
    """Logits are made for the columns that `kept` picks. With None, the output layer does not run."""
    count, columns = rows.mask.shape
    if count > 1 and columns > 1 and not pages.mask.size and not any(rows.media):  # beams begin as copies of one row
        _, firsts, copies = np.unique(np.concatenate(rows[:3], 1), axis=0, return_index=True, return_inverse=True)
        if len(firsts) < count:
            distinct, again = Rows._make((*(part[firsts] for part in rows[:3]), *rows[3:])), copies.ravel().tolist()
            logits, hidden, pages = score_rows(
                core, model, Pages.empty(pages.cache, len(firsts)), distinct, kept, all_layers
            )
            return Scored(logits[again], [states[again] for states in hidden], pages.selected(again))
    pages = core.in_turn(partial(_grown, pages, rows))
    is_whole = any(media and media.ahead is not None for media in rows.media)
    most = max(step_sizes(model.decoder.device).prefill_tokens, count)  # other callers get a step between two chunks
    chunks = list(_steps(pages, rows, rows.mask.size if is_whole else most))
    is_plain = rows.mask.all() and rows.vectors is None and not any(rows.media) and not all_layers
    if columns == 1 and is_plain and core.runner.pads(model):
        logits = core.in_turn(partial(_replayed, core.runner, model, pages, rows, chunks[0], kept is not None))
        return Scored(logits[:, None][:, slice(None) if kept is None else kept], [], pages)
    return Scored(*_computed(core, model, pages, chunks, rows, kept, all_layers), pages)


def _grown(pages: Pages, rows: Rows) -> Pages:
    if not rows.keeps_windows:
        pages.free_passed()
    return pages.grown(rows.mask)


def _steps(pages: Pages, rows: Rows, chunk: int) -> Iterator[_Chunk]:
    """The real tokens come first, a chunk at a time.

    As in stock, a masked token sees the real ones before it, and none sees it. So it is a row of its own, or, with
    nothing to see, a padding token.
    """
    columns, real = rows.mask.shape[1], rows.mask.ravel()
    tokens = rows.token_ids.ravel(), rows.positions.ravel(), pages.slots(pages.mask.shape[1] - columns).ravel()
    width = step_sizes(pages.cache.device).history(max(pages.lengths)) // pages.cache.block_size
    tables = np.full((len(pages.blocks), width), -1)
    for table, blocks in zip(tables, pages.blocks, strict=True):
        table[: len(blocks)] = blocks
    longest = rows.positions.max(1) + 1

    def step(picked: Array, query_lens: Array, seq_lens: Array, owners: Array) -> _Chunk:
        starts = np.concatenate([[0], query_lens.cumsum()])
        fields = [*(part[picked] for part in tokens), starts, seq_lens, tables[owners], longest[owners]]
        return _Chunk(picked, fields, owners)

    left, every = rows.mask.sum(1), real.nonzero()[0]
    for start in range(0, len(every), chunk):
        picked = every[start : start + chunk]
        counts = np.bincount(picked // columns, minlength=len(left))
        left, owners = left - counts, counts.nonzero()[0]
        yield step(picked, counts[owners], (np.array(pages.lengths) - left)[owners], owners)
    if not real.all():
        seen, scope = pages.mask.cumsum(1)[:, -columns:].ravel(), active_scope()
        masked = (~real).nonzero()[0]
        masked = masked[np.argsort(seen[masked] == 0, kind="stable")]
        most = _MASKED_ROWS if scope is not None and scope.is_fast else _MASKED_ROWS_IN_REFERENCE
        for picked in np.split(masked, range(most, len(masked), most)):
            query_lens = (seen[picked] > 0).astype(np.int64)
            yield step(picked, query_lens, seen[picked], picked // columns)._replace(is_masked=True)


def _prepared(pages: Pages, rows: Rows, chunk: _Chunk) -> tuple[dict[str, Array], list[StateSlot | None]]:
    """In the step's own turn: its fields, and the rows' states as they will be once it has run."""
    cache, fields, states = pages.cache, dict(zip(Step._fields, chunk.fields, strict=False)), list(pages.states)
    owners = chunk.owners.tolist()
    if (windows := cache.windows) is not None:
        if chunk.is_masked:
            windows.cover((fields["slot_mapping"] // cache.block_size).tolist())
        if not chunk.is_masked:
            for row, start, end in _spans(chunk):
                windows.advance(pages.blocks[row], start, end, rows.keeps_windows)
        tables = np.full_like(fields["block_tables"], -1)
        own = {row: windows.table(pages.blocks[row]) for row in set(owners)}
        for table, row in zip(tables, owners, strict=True):
            table[: len(own[row])] = own[row]
        fields |= {"window_slots": cache.window_slots(fields["slot_mapping"]), "window_tables": tables}
    if cache.states is not None:
        fields["state_slots"] = slots = np.full((len(owners), 2), -1)
        for index, (row, new) in enumerate(
            () if chunk.is_masked else zip(owners, cache.states.take(len(owners)), strict=True)
        ):
            slots[index], states[row] = (-1 if (old := states[row]) is None else old.index, new.index), new
    return fields, states


def _spans(chunk: _Chunk) -> Iterator[tuple[int, int, int]]:
    """For each of its rows: the batch's row, and where its tokens start and end among that row's real ones."""
    starts, ends = chunk.fields[3:5]
    return zip(chunk.owners.tolist(), (ends - np.diff(starts)).tolist(), ends.tolist(), strict=True)


def _computed(
    core: EngineCore,
    model: LoadedModel,
    pages: Pages,
    chunks: Sequence[_Chunk],
    rows: Rows,
    kept: slice | Tensor | None,
    all_layers: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Run the steps with no capture, each in a turn of its own. Returns the first two fields of `Scored`."""
    device = model.decoder.device

    def in_turn(work: Work[Any]) -> Any:
        return core.in_turn(partial(core.runner.run, model, work))

    def states(step: Step, forward: Forward, layers: Sequence[LayerCache]) -> list[Tensor]:
        taps: list[Tensor] = []
        final = forward.hidden(step, layers, rows.vectors, taps if all_layers else None)
        return [*taps, final]

    def run(chunk: _Chunk) -> list[Tensor]:
        fields, after = _prepared(pages, rows, chunk)
        given: dict[str, Any] = {
            name: torch.from_numpy(np.ascontiguousarray(a)).to(device) for name, a in fields.items()
        }
        spans = [(rows.media[row], start, end) for row, start, end in _spans(chunk)] if rows.media else []
        if not chunk.is_masked and any(media for media, _, _ in spans):
            given["media"] = step_media(spans, fields["positions"])
        result, pages.states = core.runner.run(model, partial(states, Step(**given))), after
        return result

    def head(x: Tensor, forward: Forward, _: object) -> Tensor:
        return forward.logits(x)

    outputs = [core.in_turn(partial(run, chunk)) for chunk in chunks]
    order = torch.from_numpy(np.concatenate([chunk.picked for chunk in chunks]).argsort()).to(device)
    hidden = [torch.cat(parts)[order].unflatten(0, rows.mask.shape) for parts in zip(*outputs, strict=True)]
    if kept is None:
        return hidden[-1], hidden if all_layers else []
    x = hidden[-1][:, kept]
    logits = x.new_empty(*x.shape[:2], model.decoder.vocab)
    for part, out in zip(x.flatten(0, 1).split(_LOGIT_ROWS), logits.flatten(0, 1).split(_LOGIT_ROWS), strict=True):
        out.copy_(in_turn(partial(head, part.contiguous())))
    return logits, hidden if all_layers else []


def _replayed(
    runner: ModelRunner, model: LoadedModel, pages: Pages, new: Rows, chunk: _Chunk, has_head: bool
) -> Tensor:
    """A decode step, from a bucket whose one buffer holds all of its tensors."""
    (fields, after), rows, decoder = _prepared(pages, new, chunk), len(chunk.picked), model.decoder
    if extra := padded_rows(rows) - rows:
        fills = dict.fromkeys(("token_ids", "positions", "seq_lens", "prompt_lens"), 0) | {"query_starts": rows}
        fields = {
            name: np.concatenate([a, np.full((extra, *a.shape[1:]), fills.get(name, -1))]) for name, a in fields.items()
        }
    flat = torch.from_numpy(np.concatenate([array.ravel() for array in fields.values()]))

    def logits_of(buffer: Tensor, forward: Forward, layers: Sequence[LayerCache]) -> Tensor:
        parts = buffer.split([array.size for array in fields.values()])
        step = Step(**{name: part.view(a.shape) for part, (name, a) in zip(parts, fields.items(), strict=True)})
        return forward(step, layers).logits if has_head else forward.hidden(step, layers)

    logits = runner.run_bucket(
        model,
        ("scoring", fields["block_tables"].shape),
        lambda: [torch.empty_like(flat, device=decoder.device)],
        lambda buffers: partial(logits_of, buffers[0].copy_(flat)),
        has_head,
    )
    pages.states = after
    return logits[:rows].to(decoder.dtype, copy=True)

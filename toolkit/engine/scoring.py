"""A forward pass over a padded batch that the caller has chosen: for scoring, hand-written loops and beams."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphswitch.graphs.runner import padded_rows
from graphswitch.models.decoder import Forward, Step
from graphswitch.ops.scope import Scope, active_scope

from .batch import history_length
from .driver import Driver
from .pages import Array, Pages

_LOGIT_ROWS = 512  # at a time, since they are made in float32
_MASKED_ROWS, _MASKED_ROWS_IN_REFERENCE = 512, 8  # attention's definition pairs every token with every row's keys


class Rows(NamedTuple):
    """New columns [rows, columns], after those that the pages hold."""

    token_ids: Array  # or indices into `vectors`
    positions: Array
    mask: Array
    vectors: Tensor | None = None


class Scored(NamedTuple):
    logits: Tensor  # [rows, kept columns, vocab], in the model's dtype
    hidden: list[Tensor]  # each layer's input and then the final states, if asked for
    pages: Pages


def score_rows(driver: Driver, pages: Pages, rows: Rows, kept: slice | Tensor, all_layers: bool) -> Scored:
    """Logits are made for the columns that `kept` picks."""
    count, columns = rows.mask.shape
    if count > 1 and columns > 1 and not pages.mask.size:  # beams begin as copies of one row
        _, firsts, copies = np.unique(np.concatenate(rows[:3], 1), axis=0, return_index=True, return_inverse=True)
        if len(firsts) < count:
            distinct, again = Rows._make((*(part[firsts] for part in rows[:3]), rows.vectors)), copies.ravel().tolist()
            logits, hidden, pages = score_rows(
                driver, Pages.empty(pages.cache, len(firsts)), distinct, kept, all_layers
            )
            return Scored(logits[again], [states[again] for states in hidden], pages.selected(again))
    pages = pages.grown(rows.mask)
    steps = list(_steps(pages, rows))
    if columns == 1 and len(steps) == 1 and rows.vectors is None and not all_layers and driver.pads:
        return Scored(_replayed(driver, steps[0][1])[:, None][:, kept], [], pages)
    return Scored(*driver.drive(partial(_computed, driver, steps, rows, kept, all_layers)), pages)


def _steps(pages: Pages, rows: Rows) -> Iterator[tuple[Array, list[Array]]]:
    """The flat indices of each step's tokens, and its fields. The real tokens come first, and then the masked ones.

    As in stock, a masked token sees the real ones before it, and none sees it. So it is a row of its own, or, with
    nothing to see, a padding token.
    """
    columns, real = rows.mask.shape[1], rows.mask.ravel()
    tokens = rows.token_ids.ravel(), rows.positions.ravel(), pages.slots(pages.mask.shape[1] - columns).ravel()
    tables = np.full((len(pages.blocks), history_length(max(pages.lengths)) // pages.cache.block_size), -1)
    for table, blocks in zip(tables, pages.blocks, strict=True):
        table[: len(blocks)] = blocks
    longest = rows.positions.max(1) + 1

    def step(picked: Array, query_lens: Array, seq_lens: Array, owners: Array | slice) -> tuple[Array, list[Array]]:
        starts = np.concatenate([[0], query_lens.cumsum()])
        return picked, [*(part[picked] for part in tokens), starts, seq_lens, tables[owners], longest[owners]]

    yield step(real.nonzero()[0], rows.mask.sum(1), np.array(pages.lengths), slice(None))
    if not real.all():
        seen, scope = pages.mask.cumsum(1)[:, -columns:].ravel(), active_scope()
        masked = (~real).nonzero()[0]
        masked = masked[np.argsort(seen[masked] == 0, kind="stable")]
        most = _MASKED_ROWS if scope is not None and scope.is_fast else _MASKED_ROWS_IN_REFERENCE
        for picked in np.split(masked, range(most, len(masked), most)):
            yield step(picked, (seen[picked] > 0).astype(np.int64), seen[picked], picked // columns)


def _computed(
    driver: Driver,
    steps: Sequence[tuple[Array, list[Array]]],
    rows: Rows,
    kept: slice | Tensor,
    all_layers: bool,
    forward: Forward,
    _: Scope | None,
) -> tuple[Tensor, list[Tensor]]:
    """Run the steps with no capture. Returns the first two fields of `Scored`."""
    device, outputs = driver.decoder.device, []
    for picked, arrays in steps:
        if len(picked):
            taps: list[Tensor] = []
            step = Step._make(torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays)
            with driver.locked(None) as layers:
                final = forward.hidden(step, layers, rows.vectors, taps if all_layers else None)
            outputs.append([*taps, final])
    order = torch.from_numpy(np.concatenate([picked for picked, _ in steps]).argsort()).to(device)
    hidden = [torch.cat(parts)[order].unflatten(0, rows.mask.shape) for parts in zip(*outputs, strict=True)]
    x = hidden[-1][:, kept]
    logits = x.new_empty(*x.shape[:2], driver.decoder.vocab)
    for part, out in zip(x.flatten(0, 1).split(_LOGIT_ROWS), logits.flatten(0, 1).split(_LOGIT_ROWS), strict=True):
        out.copy_(forward.logits(part.contiguous()))
    return logits, hidden if all_layers else []


def _replayed(driver: Driver, arrays: Sequence[Array]) -> Tensor:
    """A decode step, from a bucket whose one buffer holds all of its tensors."""
    rows, device = len(arrays[0]), driver.decoder.device
    if extra := padded_rows(rows) - rows:
        fills = zip(arrays, Step(0, 0, -1, rows, 0, -1, 0), strict=True)  # type: ignore[arg-type]
        arrays = [np.concatenate([array, np.full((extra, *array.shape[1:]), fill)]) for array, fill in fills]
    flat = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
    bucket = driver.runner.lease(("scoring", arrays[5].shape), lambda: [torch.empty_like(flat, device=device)])

    def run(forward: Forward, capturing: Scope | None) -> Tensor:
        def whole() -> Tensor:
            parts = bucket.buffers[0].split([array.size for array in arrays])
            step = Step._make(part.view(array.shape) for part, array in zip(parts, arrays, strict=True))
            return forward(step, layers).logits

        with driver.locked(capturing) as layers:
            return bucket.run((capturing.mode, capturing.invariant), whole, capturing) if capturing else whole()

    try:
        bucket.rows = rows + extra
        bucket.buffers[0].copy_(flat)
        return driver.drive(run)[:rows].to(driver.decoder.dtype, copy=True)
    finally:
        driver.runner.release(bucket)

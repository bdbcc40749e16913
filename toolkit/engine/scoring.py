"""A forward pass over a padded batch that the caller has chosen: for scoring, hand-written loops and beams."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphswitch.graphs.runner import padded_rows
from graphswitch.models.decoder import Forward, LayerCache, Step
from graphswitch.models.loaded import LoadedModel
from graphswitch.ops.scope import active_scope

from .core import EngineCore
from .input_batch import history_length
from .model_runner import ModelRunner, Work
from .pages import Array, Pages

_CHUNK_TOKENS = {"cpu": 512, "cuda": 8192}  # other callers get a step between two chunks
_LOGIT_ROWS = 512  # at a time, since they are made in float32
_MASKED_ROWS, _MASKED_ROWS_IN_REFERENCE = 512, 8  # attention's definition pairs every token with every row's keys


class Rows(NamedTuple):
    """New columns [rows, columns], after those that the pages hold."""

    token_ids: Array  # or indices into `vectors`
    positions: Array
    mask: Array
    vectors: Tensor | None = None


class Scored(NamedTuple):
    logits: Tensor  # [rows, kept columns, vocab], in the model's dtype; or the final hidden states
    hidden: list[Tensor]  # each layer's input and then the final states, if asked for
    pages: Pages


def score_rows(
    core: EngineCore, model: LoadedModel, pages: Pages, rows: Rows, kept: slice | Tensor | None, all_layers: bool
) -> Scored:
    """Logits are made for the columns that `kept` picks. With None, the output layer does not run."""
    count, columns = rows.mask.shape
    if count > 1 and columns > 1 and not pages.mask.size:  # beams begin as copies of one row
        _, firsts, copies = np.unique(np.concatenate(rows[:3], 1), axis=0, return_index=True, return_inverse=True)
        if len(firsts) < count:
            distinct, again = Rows._make((*(part[firsts] for part in rows[:3]), rows.vectors)), copies.ravel().tolist()
            logits, hidden, pages = score_rows(
                core, model, Pages.empty(pages.cache, len(firsts)), distinct, kept, all_layers
            )
            return Scored(logits[again], [states[again] for states in hidden], pages.selected(again))
    pages = core.in_turn(partial(pages.grown, rows.mask))
    steps = list(_steps(pages, rows, max(_CHUNK_TOKENS[model.decoder.device.type], count)))
    if columns == 1 and rows.mask.all() and rows.vectors is None and not all_layers and core.runner.pads(model):
        logits = core.in_turn(partial(_replayed, core.runner, model, steps[0][1], kept is not None))
        return Scored(logits[:, None][:, slice(None) if kept is None else kept], [], pages)
    return Scored(*_computed(core, model, steps, rows, kept, all_layers), pages)


def _steps(pages: Pages, rows: Rows, chunk: int) -> Iterator[tuple[Array, list[Array]]]:
    """The flat indices of each step's tokens, and its fields. The real tokens come first, a chunk at a time.

    As in stock, a masked token sees the real ones before it, and none sees it. So it is a row of its own, or, with
    nothing to see, a padding token.
    """
    columns, real = rows.mask.shape[1], rows.mask.ravel()
    tokens = rows.token_ids.ravel(), rows.positions.ravel(), pages.slots(pages.mask.shape[1] - columns).ravel()
    tables = np.full((len(pages.blocks), history_length(max(pages.lengths)) // pages.cache.block_size), -1)
    for table, blocks in zip(tables, pages.blocks, strict=True):
        table[: len(blocks)] = blocks
    longest = rows.positions.max(1) + 1

    def step(picked: Array, query_lens: Array, seq_lens: Array, owners: Array) -> tuple[Array, list[Array]]:
        starts = np.concatenate([[0], query_lens.cumsum()])
        return picked, [*(part[picked] for part in tokens), starts, seq_lens, tables[owners], longest[owners]]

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
            yield step(picked, (seen[picked] > 0).astype(np.int64), seen[picked], picked // columns)


def _computed(
    core: EngineCore,
    model: LoadedModel,
    steps: Sequence[tuple[Array, list[Array]]],
    rows: Rows,
    kept: slice | Tensor | None,
    all_layers: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Run the steps with no capture, each in a turn of its own. Returns the first two fields of `Scored`."""
    device = model.decoder.device

    def in_turn(work: Work[Any]) -> Any:
        return core.in_turn(partial(core.runner.run, model, work))

    def states(arrays: list[Array], forward: Forward, layers: Sequence[LayerCache]) -> list[Tensor]:
        taps: list[Tensor] = []
        step = Step._make(torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays)
        final = forward.hidden(step, layers, rows.vectors, taps if all_layers else None)
        return [*taps, final]

    def head(x: Tensor, forward: Forward, _: object) -> Tensor:
        return forward.logits(x)

    outputs = [in_turn(partial(states, arrays)) for _, arrays in steps]
    order = torch.from_numpy(np.concatenate([picked for picked, _ in steps]).argsort()).to(device)
    hidden = [torch.cat(parts)[order].unflatten(0, rows.mask.shape) for parts in zip(*outputs, strict=True)]
    if kept is None:
        return hidden[-1], hidden if all_layers else []
    x = hidden[-1][:, kept]
    logits = x.new_empty(*x.shape[:2], model.decoder.vocab)
    for part, out in zip(x.flatten(0, 1).split(_LOGIT_ROWS), logits.flatten(0, 1).split(_LOGIT_ROWS), strict=True):
        out.copy_(in_turn(partial(head, part.contiguous())))
    return logits, hidden if all_layers else []


def _replayed(runner: ModelRunner, model: LoadedModel, arrays: Sequence[Array], has_head: bool) -> Tensor:
    """A decode step, from a bucket whose one buffer holds all of its tensors."""
    rows, decoder = len(arrays[0]), model.decoder
    if extra := padded_rows(rows) - rows:
        fills = zip(arrays, Step(0, 0, -1, rows, 0, -1, 0), strict=True)  # type: ignore[arg-type]
        arrays = [np.concatenate([array, np.full((extra, *array.shape[1:]), fill)]) for array, fill in fills]
    flat = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))

    def logits_of(buffer: Tensor, forward: Forward, layers: Sequence[LayerCache]) -> Tensor:
        parts = buffer.split([array.size for array in arrays])
        step = Step._make(part.view(a.shape) for part, a in zip(parts, arrays, strict=True))
        return forward(step, layers).logits if has_head else forward.hidden(step, layers)

    logits = runner.run_bucket(
        model,
        ("scoring", arrays[5].shape),
        lambda: [torch.empty_like(flat, device=decoder.device)],
        lambda buffers: partial(logits_of, buffers[0].copy_(flat)),
        has_head,
    )
    return logits[:rows].to(decoder.dtype, copy=True)

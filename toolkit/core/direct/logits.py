"""The logits of a direct call's columns. A block that several rows or calls begin with gets its logits once."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from graphswitch.core.core import EngineCore
from graphswitch.core.media import Array
from graphswitch.graphs.memory import huge_empty
from graphswitch.models.loaded import LoadedModel

_CHUNK_BYTES, _MIN_ROWS = 2**25, 128  # of logits at a time, since they are made in float32


class KnownBlock(NamedTuple):
    """A block of tokens that has a key in the prefix cache."""

    key: bytes
    start: int  # in the flattened columns
    was_reused: bool


def logits_of(core: EngineCore, model: LoadedModel, hidden: Tensor, blocks: Sequence[KnownBlock] = ()) -> Tensor:
    """From [rows, columns, hidden] to [rows, columns, vocab], in the model's dtype."""
    size, states = core.cache.block_size, hidden.flatten(0, 1)
    if model.decoder.head.is_one_matmul and not _repeats(blocks):
        # A float32 copy's pages would take as long to fault in as the logits take to compute.
        rounded = core.in_turn(partial(core.logits, model, states, is_rounded=True))
        return rounded.view(*hidden.shape[:2], model.spec.vocab)
    logits = huge_empty((len(states), model.spec.vocab), hidden.dtype, hidden.device)
    is_left = np.ones(len(states), bool)
    sources: dict[bytes, Tensor] = {}
    copies: list[tuple[Tensor, Tensor]] = []

    def look_up() -> None:
        with core.cache.locked():
            for key, start, _ in blocks:
                place = logits[start : start + size]
                if key not in sources and (kept := core.cache.logits.get(key)) is not None:
                    [sources[key]] = kept
                if sources.setdefault(key, place) is not place:
                    copies.append((place, sources[key]))
                    is_left[start : start + size] = False

    if blocks:
        core.in_turn(look_up)
    left, chunk = np.flatnonzero(is_left), max(_CHUNK_BYTES // (4 * model.spec.vocab), _MIN_ROWS)
    for first in range(0, len(left), chunk):
        tokens = left[first : first + chunk]
        _scatter(core.in_turn(partial(core.logits, model, states[tokens])), tokens, logits)
    for place, source in copies:
        place.copy_(source)
    return logits.view(*hidden.shape[:2], logits.shape[1])


def keep_logits(core: EngineCore, logits: Tensor, blocks: Sequence[KnownBlock]) -> None:
    """In the core's turn. They are large, so only a block that has come twice keeps them, and the first go last."""
    size, kept, flat = core.cache.block_size, core.cache.logits, logits.flatten(0, 1)
    starts = {block.key: block.start for block in blocks if block.was_reused}
    with core.cache.locked():
        for key, start in reversed(list(starts.items())[: kept.limit // flat[:size].nbytes]):
            kept.put(key, flat[start : start + size])


def _repeats(blocks: Sequence[KnownBlock]) -> bool:
    return any(block.was_reused for block in blocks) or len({block.key for block in blocks}) < len(blocks)


def _scatter(part: Tensor, places: Array, whole: Tensor) -> None:
    """`whole[places] = part`, by runs of neighbours, which converts as it copies."""
    starts = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist()]
    for start, end in zip(starts, [*starts[1:], len(places)], strict=True):
        whole[places[start] : places[start] + end - start] = part[start:end]

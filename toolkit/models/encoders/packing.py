"""Runs a padded batch through the encoder, a few packed rows at a time."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphswitch.eager.cpu import thread_count, with_team
from graphswitch.models.unsupported import Unsupported

from .forward import EncoderLayer, Positions, Rows, encode

_TOKENS_PER_THREAD = 320  # in a chunk, whose activations then stay in the CPU's caches


class Seen(Enum):
    """Which positions of the result someone may read. The others are left as zeros."""

    ALL = auto()
    UNPADDED = auto()
    FIRST = auto()  # and the result has no other


class Batch:
    """Where each row's tokens are. Raises Unsupported unless they are one run, with padding only at its ends."""

    def __init__(self, mask: NDArray[np.bool_], seen: Seen) -> None:
        self._begins, self._counts = mask.argmax(1), mask.sum(1)
        places = np.arange(mask.shape[1]) - self._begins[:, None]
        if not self._counts.all() or (mask != (places >= 0) & (places < self._counts[:, None])).any():
            raise Unsupported("a row is empty, or has padding between its tokens")
        if seen is Seen.FIRST and self._begins.any():  # the head then reads a padded position
            seen = Seen.ALL
        self.seen = seen
        self._computed = np.ones_like(mask) if seen is Seen.ALL else mask

    def run(
        self, embeddings: Tensor, layers: tuple[EncoderLayer, ...], positions: dict[str, Positions], all_layers: bool
    ) -> list[Tensor]:
        """The last layer's hidden states, or every layer's. `embeddings` and RoPE's angles are padded, as these are."""
        rows, length, hidden = embeddings.shape
        first_only = self.seen is Seen.FIRST
        make = embeddings.new_zeros if self.seen is Seen.UNPADDED else embeddings.new_empty
        results = [make(rows, 1 if first_only else length, hidden) for _ in range(len(layers) if all_layers else 1)]
        for chunk in self._chunks():
            tokens = torch.from_numpy(np.flatnonzero(self._computed[chunk]))
            packed = {
                kind: each if each.angles is None else each._replace(angles=_packed(each.angles[chunk], tokens))
                for kind, each in positions.items()
            }
            states: list[Tensor] = []
            x = _packed(embeddings[chunk], tokens)
            last = with_team(
                partial(encode, x, layers, self._rows(chunk), packed, first_only, states if all_layers else None)
            )
            for result, state in zip(results, [*states, last], strict=True):
                if first_only:
                    result[chunk, 0] = state
                else:
                    result[chunk].view(-1, hidden).index_copy_(0, tokens, state)
        return results

    def _chunks(self) -> Iterator[slice]:
        """Runs of rows, of about equal numbers of tokens."""
        ends = self._computed.sum(1).cumsum()
        count = max(round(int(ends[-1]) / (_TOKENS_PER_THREAD * thread_count())), 1)
        bounds = np.searchsorted(ends, np.arange(count + 1) * ends[-1] // count, side="right")
        return (slice(begin, end) for begin, end in pairwise(bounds.tolist()) if begin < end)

    def _rows(self, chunk: slice) -> Rows:
        starts = np.append(0, self._computed[chunk].sum(1).cumsum())
        first_keys = starts[:-1] + self._begins[chunk] if self.seen is Seen.ALL else starts[:-1]
        spans = np.stack([first_keys, first_keys + self._counts[chunk], starts[:-1]], axis=1)
        return Rows(torch.from_numpy(starts), torch.from_numpy(spans))


def _packed(padded: Tensor, tokens: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, tokens)

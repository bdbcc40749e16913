"""What images bring to a sequence, and to a step that has some of its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphswitch.models.step import StepMedia

Array = np.ndarray[Any, Any]


@dataclass(eq=False)
class Media:
    """As `StepMedia`, for the tokens of one prompt. Each later token goes on from the last one's coordinates."""

    places: Array  # in order
    vectors: Tensor
    coordinates: Array | None = None  # [3, prompt]
    ahead: Array | None = None  # [prompt]

    def coordinates_of(self, start: int, end: int) -> Array:
        index = np.arange(start, end)
        if self.coordinates is None:
            return np.broadcast_to(index, (3, end - start))
        known = np.minimum(index, self.coordinates.shape[1] - 1)
        found: Array = self.coordinates[:, known] + index - known
        return found

    def whole_end(self, end: int) -> int:
        """Where a chunk can end, at this token or after it, so that all its tokens see is in the cache."""
        return end if self.ahead is None or not 0 < end <= len(self.ahead) else end + int(self.ahead[end - 1])

    def key(self, start: int, end: int) -> bytes:
        """What the keys and values of those tokens depend on, besides the ids and all that comes before them."""
        first, last = self.places.searchsorted([start, self.whole_end(end)])
        coordinates = self.coordinates_of(start, end) - np.arange(start, end)
        ahead = np.zeros(0) if self.ahead is None else self.ahead[start:end]
        rest = (part.tobytes() for part in (coordinates, ahead) if part.any())
        return b"".join((self.places[first:last].tobytes(), *self._digests[first:last], *rest))

    @cached_property
    def _digests(self) -> list[bytes]:
        rows = self.vectors.flatten(1).cpu().contiguous().view(torch.uint8).numpy()
        return [blake2b(row, digest_size=16).digest() for row in rows]


def step_media(spans: Sequence[tuple[Media | None, int, int]], positions: Array | None = None) -> StepMedia:
    """For the tokens from a start to an end in each row, where some row has media.

    `positions` are those of all the tokens, if they are not their numbers. Only rows with no coordinates take them.
    """
    given = [media for media, _, _ in spans if media is not None]
    offsets = np.cumsum([0, *(end - start for _, start, end in spans)])
    positions = np.concatenate([np.arange(start, end) for _, start, end in spans]) if positions is None else positions
    places, vectors, coordinates, ahead = [], [], np.tile(positions, (3, 1)), np.zeros(len(positions), np.int64)
    for (media, start, end), offset in zip(spans, offsets, strict=False):
        if media is None:
            continue
        first, last = media.places.searchsorted([start, end])
        places.append(media.places[first:last] - start + offset)
        vectors.append(media.vectors[first:last])
        if media.coordinates is not None:
            coordinates[:, offset : offset + end - start] = media.coordinates_of(start, end)
        if media.ahead is not None:
            ahead[offset:][: len(media.ahead[start:end])] = media.ahead[start:end]
    joined = torch.cat([part for part in vectors if len(part)] or vectors[:1])
    is_turned = any(media.coordinates is not None for media in given)
    arrays = np.concatenate(places), coordinates if is_turned else None, ahead if ahead.any() else None
    where, turns, further = (None if each is None else torch.from_numpy(each).to(joined.device) for each in arrays)
    assert where is not None
    return StepMedia(where, joined, turns, further)

"""What images bring to a sequence, and to a step that has some of its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple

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

    def position_of(self, index: int) -> int:
        """Of a text token, whose three coordinates are equal."""
        return int(self.coordinates_of(index, index + 1)[0, 0])

    def chunk_end(self, end: int) -> int:
        """Where a chunk can end, at this token or after it, so that all that its tokens see is in the cache."""
        if self.ahead is None or not 0 < end <= len(self.ahead):
            return end
        return end + int(self.ahead[end - 1])

    def key(self, start: int, end: int) -> bytes:
        """What the keys and values of those tokens depend on, besides the ids and all that comes before them."""
        first, last = self.places.searchsorted([start, self.chunk_end(end)])
        shifts = self.coordinates_of(start, end) - np.arange(start, end)
        ahead = np.zeros(0) if self.ahead is None else self.ahead[start:end]
        parts = [self.places[first:last].tobytes(), *self._digests[first:last]]
        parts += [array.tobytes() for array in (shifts, ahead) if array.any()]
        return b"".join(parts)

    @cached_property
    def _digests(self) -> list[bytes]:
        rows = self.vectors.flatten(1).cpu().contiguous().view(torch.uint8).numpy()
        return [blake2b(row, digest_size=16).digest() for row in rows]


class Span(NamedTuple):
    """A row's tokens in a step."""

    media: Media | None
    start: int
    end: int


def step_media(spans: Sequence[Span], positions: Array | None = None) -> StepMedia:
    """For a step in which some row has media.

    `positions` are those of all the tokens, if they are not their numbers. Only rows with no coordinates take them.
    """
    if positions is None:
        positions = np.concatenate([np.arange(span.start, span.end) for span in spans])
    coordinates, ahead = np.tile(positions, (3, 1)), np.zeros(len(positions), np.int64)
    places, vectors, has_coordinates, offset = [], [], False, 0
    for media, start, end in spans:
        if media is not None:
            first, last = media.places.searchsorted([start, end])
            places.append(media.places[first:last] - start + offset)
            vectors.append(media.vectors[first:last])
            if media.coordinates is not None:
                has_coordinates = True
                coordinates[:, offset : offset + end - start] = media.coordinates_of(start, end)
            if media.ahead is not None:
                in_prompt = media.ahead[start:end]
                ahead[offset : offset + len(in_prompt)] = in_prompt
        offset += end - start
    joined = torch.cat([part for part in vectors if len(part)] or vectors[:1])  # an empty part may have fewer layers
    return StepMedia(
        places=torch.from_numpy(np.concatenate(places)).to(joined.device),
        vectors=joined,
        coordinates=torch.from_numpy(coordinates).to(joined.device) if has_coordinates else None,
        ahead=torch.from_numpy(ahead).to(joined.device) if ahead.any() else None,
    )

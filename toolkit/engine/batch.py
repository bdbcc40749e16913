"""The running requests as tensors. A step advances them in place, so plain decoding needs no rebuild."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphswitch.graphs.runner import padded_width
from graphswitch.ops import Reasoning

from .request import Request
from .speculation import MOST_DRAFTS

_SHORTEST_HISTORY = 128


class Batch(NamedTuple):
    """The fields are named for the ops' arguments. Each request has a row, and then one for each of its drafts.

    A draft's row is the request as it would be if that draft were accepted. So checking drafts is a decode step, with
    the penalties and the draw that each position would have had.
    """

    history: Tensor  # [rows, length]
    lengths: Tensor
    computed: Tensor
    query_lens: Tensor
    finish: Tensor
    block_tables: Tensor  # [rows, width]
    prompt_lens: Tensor
    max_lengths: Tensor
    end_ids: Tensor  # [rows, ends]
    stops: Tensor  # [rows, count, longest]
    banned_ids: Tensor  # [rows, bans]
    banned_until: Tensor  # [rows, bans]
    allowed_ids: Tensor  # [rows, allowed]
    repetition: Tensor
    frequency: Tensor
    presence: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seeds: Tensor
    starts: Tensor  # each row's own number
    drafts: Tensor  # [rows, most]
    reasoning: Tensor
    reasoning_ids: Tensor  # [rows, 2]


_FILLS = dict.fromkeys(("block_tables", "end_ids", "stops", "banned_ids", "allowed_ids", "drafts"), -1)
_FILLS |= {"repetition": 1}
PADDING = tuple(_FILLS.get(name, 0) for name in Batch._fields)
"""What each field holds beyond its real entries. A padding row has no query, so it writes nothing."""


def history_length(tokens: int) -> int:
    """The width of a batch's history. It is a power of two, with a place for at least the next token."""
    return max(_SHORTEST_HISTORY, 1 << tokens.bit_length())


def build_batch(requests: Sequence[Request], query_lens: Sequence[int], block_size: int, device: torch.device) -> Batch:
    rows = [
        (r, query, ahead) for r, query in zip(requests, query_lens, strict=True) for ahead in range(1 + len(r.drafts))
    ]
    requests, settings = [r for r, _, _ in rows], [r.settings for r, _, _ in rows]
    length = history_length(max(len(request.tokens) + len(request.drafts) for request in requests))
    has_drafts = len(rows) > len(query_lens)

    def integers(values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int64, device=device)

    def floats(values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float32, device=device)

    def padded(rows: Sequence[Sequence[int]], width: int | None = None) -> Tensor:
        table = np.full((len(rows), max(map(len, rows)) if width is None else width), -1, dtype=np.int64)
        for index, row in enumerate(rows):
            table[index, : len(row)] = row
        return torch.from_numpy(table).to(device)

    count = max(len(s.stops) for s in settings)
    # Stops are padded on the left, so they must fill a bucket's width already.
    longest = padded_width(max((len(stop) for s in settings for stop in s.stops), default=0))
    stops = [[id_ for stop in s.stops for id_ in (-1,) * (longest - len(stop)) + stop] for s in settings]
    return Batch(
        history=padded([r.tokens + r.drafts[:ahead] if ahead else r.tokens for r, _, ahead in rows], length),
        lengths=integers(len(r.tokens) + ahead for r, _, ahead in rows),
        computed=integers(r.computed + ahead for r, _, ahead in rows),
        query_lens=integers(query for _, query, _ in rows),
        finish=integers(r.finish for r in requests),
        block_tables=padded([r.blocks for r in requests], -(-length // block_size)),
        prompt_lens=integers(r.prompt_len for r in requests),
        max_lengths=integers(r.prompt_len + r.settings.max_new_tokens for r in requests),
        end_ids=padded([s.end_ids for s in settings]),
        stops=padded(stops, count * longest).view(len(requests), count, longest),
        banned_ids=padded([[id_ for id_, _ in s.bans] for s in settings]),
        banned_until=padded([[until for _, until in s.bans] for s in settings]),
        allowed_ids=padded(
            [r.settings.ids_after_reasoning * (r.reasoning == Reasoning.ENDED and not ahead) for r, _, ahead in rows]
        ),
        repetition=floats(s.repetition_penalty for s in settings),
        frequency=floats(s.frequency_penalty for s in settings),
        presence=floats(s.presence_penalty for s in settings),
        temperature=floats(s.temperature for s in settings),
        top_k=integers(s.top_k for s in settings),
        top_p=floats(s.top_p for s in settings),
        min_p=floats(s.min_p for s in settings),
        seeds=integers(r.seed for r in requests),
        starts=integers(range(len(rows))),
        drafts=padded([() if ahead else r.drafts for r, _, ahead in rows], MOST_DRAFTS * has_drafts),
        reasoning=integers(r.reasoning for r in requests),
        reasoning_ids=padded([s.reasoning_ids for s in settings]),
    )

"""The end of a step: every row's state moves on, without leaving the device."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range


class Finish(IntEnum):
    """A row's stop flag."""

    RUNNING = 0
    END_TOKEN = 1
    STOP_SEQUENCE = 2
    LENGTH = 3
    NO_VALID_TOKEN = 4


STATE_SHAPES = {
    "history": "int64[rows, length]",
    **dict.fromkeys(("lengths", "computed", "query_lens", "finish", "prompt_lens", "max_lengths"), "int64[rows]"),
    "end_ids": "int64[rows, ends]",
    "stops": "int64[rows, count, longest]",
}


@op(
    shapes={"tokens": "int64[rows]", **STATE_SHAPES},
    mutates=["history", "lengths", "computed", "query_lens", "finish"],
    exact=True,
    invariant_over="rows",
)
def update_state(
    tokens: Tensor,
    history: Tensor,
    lengths: Tensor,
    computed: Tensor,
    query_lens: Tensor,
    finish: Tensor,
    prompt_lens: Tensor,
    max_lengths: Tensor,
    end_ids: Tensor,
    stops: Tensor,
) -> None:
    """Advance each running row that had a query in this step, in place.

    Its query counts as computed. If that was the last of its history, its token is appended, and `finish` is
    set by the first that holds: a negative token, an end id, a stop sequence at the end of the output, the
    length limit. Its next query is then all that is left to compute, or nothing once it has finished.
    `end_ids` are padded with -1, and `stops` with -1 on the left.
    """
    live = (finish == Finish.RUNNING) & (query_lens > 0)
    computed += query_lens * live
    emits = live & (computed == lengths)
    position = torch.arange(history.shape[1], device=history.device)
    history.copy_(torch.where(emits[:, None] & (position == lengths[:, None]), tokens[:, None], history))
    lengths += emits

    # The end of each row's output, as long as the longest stop sequence, with -1 where the output is shorter.
    recent = lengths[:, None] - torch.arange(stops.shape[2], 0, -1, device=history.device)
    tail = history.gather(1, recent.clamp(0, history.shape[1] - 1))
    tail = tail.where(recent >= prompt_lens[:, None].clamp(min=0), -1)
    matches = ((stops == tail[:, None]) | (stops < 0)).all(2)
    is_real_stop = (stops >= 0).any(2)
    stopped = (matches & is_real_stop).any(1)
    flag = torch.where(lengths >= max_lengths, int(Finish.LENGTH), int(Finish.RUNNING))
    flag = flag.masked_fill(stopped, int(Finish.STOP_SEQUENCE))
    flag = flag.masked_fill((end_ids == tokens[:, None]).any(1), int(Finish.END_TOKEN))
    flag = flag.masked_fill(tokens < 0, int(Finish.NO_VALID_TOKEN))
    finish.copy_(flag.where(emits, finish))
    next_query_lens = (lengths - computed) * (finish == Finish.RUNNING)
    query_lens.copy_(next_query_lens.where(live, query_lens))


@update_state.check
def _check(
    tokens: Tensor,
    history: Tensor,
    lengths: Tensor,
    computed: Tensor,
    query_lens: Tensor,
    finish: Tensor,
    *_: Any,
) -> None:
    if history.shape[1] == 0:
        raise ValueError("history needs at least one column")
    if history.is_cpu:
        live = (finish == Finish.RUNNING) & (query_lens > 0)
        check_range("lengths", lengths.where(live, 0), 0, history.shape[1])


@update_state.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    rows, length = draw.size(0, 12), draw.size(2, 10)
    lengths = draw.integers(rows, low=1, end=length)
    query_lens = torch.minimum(draw.integers(rows, low=0, end=4), lengths)
    behind = draw.integers(rows, low=0, end=4) == 0
    return {
        "history": draw.integers(rows, length, low=0, end=3),
        "lengths": lengths,
        "computed": (lengths - query_lens - behind.long()).clamp(min=0),
        "query_lens": query_lens,
        "finish": (draw.integers(rows, low=0, end=6) == 0).long(),
        "tokens": draw.integers(rows, low=draw.choice([0, -1]), end=3),
        "prompt_lens": draw.integers(rows, low=0, end=length),
        "max_lengths": draw.integers(rows, low=1, end=2 * length),
        "end_ids": draw.integers(rows, draw.size(0, 2), low=-1, end=6),
        "stops": draw.integers(rows, draw.size(0, 3), draw.size(0, 3), low=-1, end=3),
    }

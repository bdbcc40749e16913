"""The end of a step that checks drafts: a row takes as many of them as the target model agrees with."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from .penalties import check_vocabulary
from .runtime.draw import Draw, draw_per_row
from .runtime.registry import op
from .runtime.shapes import check_range
from .state import STATE_SHAPES, Finish, update_state

RULES = ("target", "top1", "top_p", "all", "none")  # in the kernels' order
_NO_RANK = 2**62


class Reasoning(IntEnum):
    """How far a row is in ending its thinking."""

    THINKING = 0
    ENDING = 1  # the end-of-thinking token is among the last four
    ENDED = 2  # the last four are newline, end-of-thinking, newline, newline
    ANSWERING = 3


@op(
    shapes={
        "logits": "float[places, vocab]",
        "sampled": "int64[places]",
        "starts": "int64[rows]",
        "drafts": "int64[rows, max_drafts]",
        **STATE_SHAPES,
        "reasoning": "int64[rows]",
        "reasoning_ids": "int64[rows, 2]",
        "temperature": "float32[rows]",
        "top_p": "float32[rows]",
    },
    mutates=[*update_state.mutates, "reasoning"],
    exact=True,
)
def speculate_verify(
    logits: Tensor,
    sampled: Tensor,
    starts: Tensor,
    drafts: Tensor,
    history: Tensor,
    lengths: Tensor,
    computed: Tensor,
    query_lens: Tensor,
    finish: Tensor,
    prompt_lens: Tensor,
    max_lengths: Tensor,
    end_ids: Tensor,
    stops: Tensor,
    reasoning: Tensor,
    reasoning_ids: Tensor,
    temperature: Tensor,
    top_p: Tensor,
    rule: str = "target",
    window: int = 2,
    max_candidates: int = 5,
    one_step_stop: bool = False,
) -> tuple[Tensor, Tensor]:
    """Emit each row's drafts up to the first that is rejected, and then the target's own token.

    Returns the tokens [rows, max_drafts + 1], padded with -1, and their counts. Each is appended as by
    `update_state`, so a row stops at an end token or its limit, and one that is finished or has no query is skipped.

    Place starts + i of `logits` and `sampled` is the target's after the row's first i drafts, which are padded with
    -1. A row whose query is in its prompt accepts none. The rule accepts a draft if it is:

    - "target": the sampled token. This gives the tokens of plain decoding.
    - "top1": the best token.
    - "top_p": among the best tokens up to the one that reaches top_p, at most `max_candidates`, and one for a greedy
      row. Failing that, the second best with `window` best drafts after it; those are accepted and the walk ends.
    - "all", "none": always, never.

    `reasoning` moves on with each token, by the end-of-thinking and newline ids in `reasoning_ids`. No draft is
    accepted while it is `Reasoning.ENDING`. With `one_step_stop`, every row finishes at its first token.
    """
    max_drafts = drafts.shape[1]
    places = (starts[:, None] + torch.arange(max_drafts + 1, device=starts.device)).clamp(0, logits.shape[0] - 1)
    is_decoding = computed >= prompt_lens
    offered = ((drafts >= 0) & (drafts < logits.shape[1]) & is_decoding[:, None]).cumprod(1) > 0
    if rule == "target":
        accepted = _count_leading(offered & (drafts == sampled[places[:, :max_drafts]]))
    elif rule == "all":
        accepted = _count_leading(offered)
    elif rule == "none":
        accepted = torch.zeros_like(starts)
    else:
        rank, mass = _rank_and_mass(logits[places[:, :max_drafts]].float(), drafts.where(offered, 0), temperature)
        if rule == "top1":
            accepted = _count_leading(offered & (rank == 0))
        else:
            accepted = _accepted_by_top_p(offered, rank, mass, top_p.where(temperature > 0, 0), window, max_candidates)

    limits = torch.zeros_like(max_lengths) if one_step_stop else max_lengths
    active = torch.ones_like(starts, dtype=torch.bool)  # the rows that have accepted every draft so far
    tokens, emitted = [], []
    for index in range(max_drafts + 1):
        takes_draft = (index < accepted) & (reasoning != Reasoning.ENDING)
        token = sampled[places[:, index]]
        if index < max_drafts:
            token = drafts[:, index].where(takes_draft, token)
        old_lengths = lengths.clone()
        queries = query_lens * active  # `update_state` skips a row with no query
        update_state.definition(token, history, lengths, computed, queries, finish, prompt_lens, limits, end_ids, stops)
        query_lens.copy_(queries.where(active, query_lens))
        emits = lengths > old_lengths
        status = _next_reasoning(reasoning, reasoning_ids, history, lengths, prompt_lens)
        reasoning.copy_(status.where(emits, reasoning))
        tokens.append(token.where(emits, -1))
        emitted.append(emits)
        active = emits & takes_draft
    return torch.stack(tokens, dim=1), torch.stack(emitted, dim=1).sum(1)


def _count_leading(flags: Tensor) -> Tensor:
    """How many of each row's flags are true before the first that is false."""
    return flags.cumprod(1).sum(1)


def _rank_and_mass(logits: Tensor, drafts: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """How many tokens beat each draft, and their total probability. Ties go by id; a banned draft has no rank."""
    draft_logit = logits.gather(2, drafts[..., None])
    has_lower_id = torch.arange(logits.shape[2], device=logits.device) < drafts[..., None]
    beats = (logits > draft_logit) | ((logits == draft_logit) & has_lower_id)
    scores = (logits - logits.amax(2, keepdim=True)) / temperature.where(temperature > 0, 1)[:, None, None]
    rank = beats.sum(2).where(draft_logit[..., 0] > -torch.inf, _NO_RANK)
    return rank, (scores.double().softmax(2) * beats).sum(2)


def _accepted_by_top_p(
    offered: Tensor, rank: Tensor, mass: Tensor, top_p: Tensor, window: int, max_candidates: int
) -> Tensor:
    in_nucleus = (mass < top_p[:, None]) | (top_p[:, None] >= 1)
    accepted = _count_leading(offered & (rank < max_candidates) & (in_nucleus | (rank == 0)))
    # The first rejected draft is rescued if it is second best, and each of the next `window` is the best.
    distance = torch.arange(offered.shape[1], device=offered.device) - accepted[:, None]
    wanted_rank = torch.where(distance == 0, 1, 0)
    fits = offered & (distance >= 0) & (distance <= window) & (rank == wanted_rank)
    return torch.where(fits.sum(1) == window + 1, accepted + window + 1, accepted)


def _next_reasoning(status: Tensor, ids: Tensor, history: Tensor, lengths: Tensor, prompt_lens: Tensor) -> Tensor:
    """Each row's `Reasoning`, from its last one and from the last four tokens of its output."""
    positions = lengths[:, None] - torch.arange(4, 0, -1, device=history.device)
    last_four = history.gather(1, positions.clamp(0, history.shape[1] - 1))
    is_output = (positions >= prompt_lens[:, None].clamp(min=0)) & (last_four >= 0)
    is_end = is_output & (last_four == ids[:, :1])
    is_newline = is_output & (last_four == ids[:, 1:])
    has_ended = is_newline[:, 0] & is_end[:, 1] & is_newline[:, 2] & is_newline[:, 3]
    result = torch.where(status == Reasoning.THINKING, int(Reasoning.THINKING), int(Reasoning.ANSWERING))
    result = result.masked_fill(is_end.any(1), int(Reasoning.ENDING))
    result = result.masked_fill(has_ended, int(Reasoning.ENDED))
    return result.masked_fill(status >= Reasoning.ENDED, int(Reasoning.ANSWERING))


@speculate_verify.check
def _check(
    logits: Tensor,
    sampled: Tensor,
    starts: Tensor,
    drafts: Tensor,
    history: Tensor,
    lengths: Tensor,
    computed: Tensor,
    query_lens: Tensor,
    finish: Tensor,
    *rest: Any,
) -> None:
    *_, rule, window, max_candidates, _one_step_stop = rest
    check_vocabulary(logits)
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}, but is {rule!r}")
    for name, value, low in (("window", window, 0), ("max_candidates", max_candidates, 1)):
        if type(value) is not int or not low <= value <= 2**24:
            raise ValueError(f"{name} must be an integer from {low} to {2**24:,}, but is {value!r}")
    if 0 in (len(logits), history.shape[1]):
        raise ValueError("logits needs at least one place, and history at least one column")
    if history.is_cpu:
        live = (finish == Finish.RUNNING) & (query_lens > 0)
        draft_counts = _count_leading(drafts >= 0)
        for name, firsts, end in (("starts", starts, len(logits)), ("lengths", lengths, history.shape[1])):
            check_range(name, firsts.where(live, 0), 0, end)
            check_range(f"{name} plus the drafts", (firsts + draft_counts).where(live, 0), 0, end)


def _nudged_thresholds(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A draft within float32 rounding of the top-p edge may land on either side."""
    top_p = arguments["top_p"]
    return (arguments | {"top_p": top_p.where(top_p >= 1, top_p * factor)} for factor in (1 - 1e-5, 1 + 1e-5))


speculate_verify.near_ties = _nudged_thresholds


@speculate_verify.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    rows, max_drafts, vocab = draw.size(0, 8), draw.size(0, 6), draw.choice([3, 3, 9, 700])
    logits = draw.floats(max(1, rows * (max_drafts + 1)), vocab, scale=draw.choice([1, 4]))
    logits = logits.round() if draw.flag() else logits
    logits = logits.masked_fill(draw.integers(*logits.shape, low=0, end=8) == 0, -torch.inf)
    starts = draw.permutation(rows) * (max_drafts + 1)
    # Mostly the best tokens, so that walks get far.
    ranks = (draw.integers(2, len(logits), low=-draw.choice([2, 9]), end=3)).clamp(min=0)
    sampled, proposed = logits.argsort(descending=True, stable=True).gather(1, ranks.T).T
    drafts = proposed[starts[:, None] + torch.arange(max_drafts)]
    lengths = draw.integers(rows, low=1, end=8)
    query_lens = torch.minimum(torch.tensor([1, 1, 1, 1, 1, 1, 0, 2])[draw.integers(rows, low=0, end=8)], lengths)
    return {
        "logits": draw.place(logits),
        "sampled": draw.place(sampled.masked_fill(draw.integers(len(logits), low=0, end=40) == 0, -1)),
        "starts": draw.place(starts),
        "drafts": draw.place(drafts.masked_fill(draw.integers(rows, max_drafts, low=0, end=12) == 0, -1)),
        "history": draw.integers(rows, 8 + max_drafts, low=0, end=2),
        "lengths": lengths,
        "computed": (lengths - query_lens - (draw.integers(rows, low=0, end=9) == 0).long()).clamp(min=0),
        "query_lens": query_lens,
        "finish": (draw.integers(rows, low=0, end=9) == 0).long(),
        "prompt_lens": draw.integers(rows, low=0, end=3),
        "max_lengths": draw.integers(rows, low=1, end=30),
        "end_ids": draw.integers(rows, draw.size(0, 2), low=-1, end=12),
        "stops": draw.integers(rows, draw.size(0, 2), draw.size(2, 4), low=-1, end=3),
        "reasoning": draw.integers(rows, low=0, end=draw.choice([1, 4])),
        "reasoning_ids": draw.integers(rows, 2, low=-1, end=draw.choice([0, 2])),
        "temperature": draw_per_row(draw, rows, [1, 0.6, 0]),
        "top_p": draw_per_row(draw, rows, [0.9, 1, 0.55, 0]),
        "rule": draw.choice([*RULES, "top_p", "top_p"]),
        "window": draw.size(0, 2),
        "max_candidates": draw.choice([1, 2, 5]),
        "one_step_stop": draw.size(0, 5) == 5,
    }

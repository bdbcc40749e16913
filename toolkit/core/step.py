"""One step. It has only ops, and no host read, so that it can be captured."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.forward.decoder import Forward
from graphswitch.models.parts import recomputes_past
from graphswitch.models.step import LayerCache, Step, StepMedia
from graphswitch.ops.outcomes import step_outcomes

from .input_batch import Batch
from .mirror import Download
from .request import Request
from .speculation import AcceptanceRule


class ModelRunnerOutput(NamedTuple):
    """A step's results, for every row of the batch, padding included. The next step may overwrite them."""

    plan: Mapping[Request, int]  # in the order of the rows
    batch: Batch
    hidden: Tensor  # [tokens, hidden], if a request has asked for them
    logits: Tensor
    scores: Tensor  # what the tokens were picked from
    tokens: Tensor  # [rows], or [rows, most] if drafts were checked
    counts: Tensor | None  # of each row's tokens, if drafts were checked


class TokensOnlyOutput(NamedTuple):
    """The result of a GPU step whose requests want only their tokens. The step may still be running."""

    plan: Mapping[Request, int]
    rows: Sequence[int]  # of the plan's requests
    outcomes: Download


def brief_step(b: Batch, block_size: int, tokens: int, forward: Forward, cache: Sequence[LayerCache]) -> Tensor:
    """A step that returns only each row's token and flags, so that little is copied out of a graph's memory."""
    _, _, scores, picked, _ = forward_and_sample(b, block_size, tokens, None, forward, cache)
    assert scores is not None and picked is not None
    return step_outcomes(picked, b.finish, scores)


def forward_and_sample(
    b: Batch,
    block_size: int,
    tokens: int,
    rule: AcceptanceRule | None,
    forward: Forward,
    cache: Sequence[LayerCache],
    media: StepMedia | None = None,
    needs_hidden: bool = False,
) -> tuple[Tensor | None, ...]:
    """Compute the rows' queries, packed into `tokens` places. Returns the last five fields of the output."""
    packed = ops.pack_tokens(b.history, b.computed, b.query_lens, b.block_tables, block_size, tokens)
    lengths = b.prompt_lens if recomputes_past(forward.decoder) is None else b.lengths
    step = Step(*packed, b.block_tables, lengths, b.state_slots if b.state_slots.shape[1] else None, media=media)
    if b.window_tables.shape[1]:
        _, _, slots, _, _ = ops.pack_tokens(b.history, b.computed, b.query_lens, b.window_tables, block_size, tokens)
        step = step._replace(window_slots=slots, window_tables=b.window_tables)
    if b.positions.shape[1] and tokens == len(b.positions):
        step = step._replace(positions=b.positions[:, 0])
    output = forward(step, cache, needs_hidden)
    return *output, *sample(penalise(output.logits, b), b, rule)


def penalise(logits: Tensor, b: Batch) -> Tensor:
    penalties = b.repetition, b.frequency, b.presence, b.banned_ids, b.banned_until, b.allowed_ids
    logits = ops.apply_penalties(logits, b.history, b.lengths, b.prompt_lens, *penalties)
    return ops.steer_logits(logits, b.masks, b.bias_ids, b.biases) if b.masks.shape[1] or b.biases.shape[1] else logits


def sample(logits: Tensor, b: Batch, rule: AcceptanceRule | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Pick each row's token and advance the batch. Returns the last three fields of the output."""
    scores = ops.filter_logits(logits, b.temperature, b.top_k, b.top_p, b.min_p)
    tokens = ops.sample_tokens(scores, b.temperature, b.seeds, b.lengths)
    state = b.history, b.lengths, b.computed, b.query_lens, b.finish, b.prompt_lens, b.max_lengths, b.end_ids, b.stops
    if rule is None:
        ops.update_state(tokens, *state)
        return scores, tokens, None
    settings = b.reasoning, b.reasoning_ids, b.temperature, b.top_p
    return scores, *ops.speculate_verify(logits, tokens, b.starts, b.drafts, *state, *settings, *rule)

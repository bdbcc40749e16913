"""One step of requests. It has only ops, and no host read, so that it can be captured."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.protocol import ModelForward
from graphswitch.models.step import LayerCache, Output, StepMedia
from graphswitch.ops.outcomes import step_outcomes
from graphswitch.ops.sampling import sample_with_margins

from .input_batch import Batch
from .mirror import Download
from .request import Request
from .speculation import AcceptanceRule
from .step_builder import build_step


class StepKind(NamedTuple):
    """All that tells apart the steps of one batch. Each padded kind has a capture of its own.

    Attributes:
        rule: by which drafts and reasoning are checked, if any are.
        is_tokens_only: the step returns only each row's token and flags, so that little leaves a GPU.
    """

    rows: int
    tokens: int
    rule: AcceptanceRule | None = None
    is_tokens_only: bool = False
    needs_hidden: bool = False


class Sampled(NamedTuple):
    scores: Tensor  # what the tokens were picked from
    tokens: Tensor  # [rows], or [rows, most] if drafts were checked
    counts: Tensor | None  # of each row's tokens, if drafts were checked


class ModelRunnerOutput(NamedTuple):
    """A step's results, for every row of the batch, padding included. The next step may overwrite them."""

    plan: Mapping[Request, int]  # in the order of the rows
    batch: Batch
    forward: Output
    sampled: Sampled


class TokensOnlyOutput(NamedTuple):
    """The result of a GPU step whose requests want only their tokens. The step may still be running."""

    plan: Mapping[Request, int]
    rows: Sequence[int]  # of the plan's requests
    outcomes: Download


def forward_and_sample(
    batch: Batch,
    kind: StepKind,
    block_size: int,
    forward: ModelForward,
    cache: Sequence[LayerCache],
    media: StepMedia | None = None,
) -> tuple[Output, Sampled] | Tensor:
    """Compute the rows' queries and pick their tokens. A step of tokens only returns its `step_outcomes`."""
    step = build_step(batch.rows, forward.spec, block_size, kind.tokens, media)
    output = forward(step, cache, kind.needs_hidden)
    sampled = sample(penalise(output.logits, batch), batch, kind.rule)
    if kind.is_tokens_only:
        return step_outcomes(sampled.tokens, batch.finish, sampled.scores)
    return output, sampled


def draft_step(
    batch: Batch, block_size: int, drafter: ModelForward, cache: Sequence[LayerCache]
) -> tuple[Tensor, Tensor]:
    """Each row's next token and its margin, by the drafter, with the penalties and noise that the model will have."""
    rows = batch.rows
    logits = drafter(build_step(rows, drafter.spec, block_size, len(rows.lengths)), cache, False).logits
    scores = ops.filter_logits(penalise(logits, batch), batch.temperature, batch.top_k, batch.top_p, batch.min_p)
    return sample_with_margins(scores, batch.temperature, batch.seeds, rows.lengths)


def penalise(logits: Tensor, batch: Batch) -> Tensor:
    rows = batch.rows
    penalties = batch.repetition, batch.frequency, batch.presence
    bans = batch.banned_ids, batch.banned_until, batch.allowed_ids
    logits = ops.apply_penalties(logits, rows.history, rows.lengths, rows.prompt_lens, *penalties, *bans)
    if batch.masks.shape[1] or batch.biases.shape[1]:
        logits = ops.steer_logits(logits, batch.masks, batch.bias_ids, batch.biases)
    return logits


def sample(logits: Tensor, batch: Batch, rule: AcceptanceRule | None) -> Sampled:
    """Pick each row's token and advance the batch."""
    rows = batch.rows
    scores = ops.filter_logits(logits, batch.temperature, batch.top_k, batch.top_p, batch.min_p)
    tokens = ops.sample_tokens(scores, batch.temperature, batch.seeds, rows.lengths)
    advanced = rows.history, rows.lengths, rows.computed, rows.query_lens, batch.finish
    stopping = rows.prompt_lens, batch.max_lengths, batch.end_ids, batch.stops
    if rule is None:
        ops.update_state(tokens, *advanced, *stopping)
        return Sampled(scores, tokens, counts=None)
    checking = batch.reasoning, batch.reasoning_ids, batch.temperature, batch.top_p
    tokens, counts = ops.speculate_verify(
        logits, tokens, batch.starts, batch.drafts, *advanced, *stopping, *checking, *rule
    )
    return Sampled(scores, tokens, counts)

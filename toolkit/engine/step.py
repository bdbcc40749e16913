"""One step. It has only ops, and no host read, so that it can be captured."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

import graphswitch.ops as ops
from graphswitch.models.decoder import Forward, LayerCache, Step

from .input_batch import Batch
from .request import Request
from .speculation import AcceptanceRule


class ModelRunnerOutput(NamedTuple):
    """A row for each of the batch's, padding included. The next step may overwrite them."""

    plan: Mapping[Request, int]  # in the order of the rows
    batch: Batch
    hidden: Tensor  # [tokens, hidden]
    logits: Tensor
    scores: Tensor  # what the tokens were picked from
    tokens: Tensor  # [rows], or [rows, most] if drafts were checked
    counts: Tensor | None  # of each row's tokens, if drafts were checked


def forward_and_sample(
    b: Batch, block_size: int, tokens: int, rule: AcceptanceRule | None, forward: Forward, cache: Sequence[LayerCache]
) -> tuple[Tensor | None, ...]:
    """Compute the rows' queries, packed into `tokens` places. Returns the last five fields of the output."""
    packed = ops.pack_tokens(b.history, b.computed, b.query_lens, b.block_tables, block_size, tokens)
    output = forward(Step(*packed, b.block_tables, b.prompt_lens), cache)
    return *output, *sample(penalise(output.logits, b), b, rule)


def penalise(logits: Tensor, b: Batch) -> Tensor:
    penalties = b.repetition, b.frequency, b.presence, b.banned_ids, b.banned_until, b.allowed_ids
    return ops.apply_penalties(logits, b.history, b.lengths, b.prompt_lens, *penalties)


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

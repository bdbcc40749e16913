"""One step, in two halves that can each run alone. Only ops, and no host read, so that it can be captured."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from graphswitch import ops
from graphswitch.models.decoder import Forward, LayerCache, Output, Step

from .batch import Batch
from .speculation import Verification


class Stepped(NamedTuple):
    """One row for each of the batch's, padding included."""

    hidden: Tensor  # [tokens, hidden]
    logits: Tensor
    scores: Tensor  # what the tokens were picked from
    tokens: Tensor  # [rows], or [rows, most] if drafts were checked
    counts: Tensor | None  # of each row's tokens, if drafts were checked


def score(
    forward: Forward, cache: Sequence[LayerCache], b: Batch, block_size: int, tokens: int
) -> tuple[Output, Tensor]:
    """Compute the rows' queries, packed into `tokens` places. Also returns the logits after the penalties."""
    packed = ops.pack_tokens(b.history, b.computed, b.query_lens, b.block_tables, block_size, tokens)
    output = forward(Step(*packed, b.block_tables, b.prompt_lens), cache)
    penalties = b.repetition, b.frequency, b.presence, b.banned_ids, b.banned_until, b.allowed_ids
    return output, ops.apply_penalties(output.logits, b.history, b.lengths, b.prompt_lens, *penalties)


def sample(logits: Tensor, b: Batch, verification: Verification | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Pick each row's token and advance the batch. Returns the last three fields of `Stepped`."""
    scores = ops.filter_logits(logits, b.temperature, b.top_k, b.top_p, b.min_p)
    tokens = ops.sample_tokens(scores, b.temperature, b.seeds, b.lengths)
    state = b.history, b.lengths, b.computed, b.query_lens, b.finish, b.prompt_lens, b.max_lengths, b.end_ids, b.stops
    if verification is None:
        ops.update_state(tokens, *state)
        return scores, tokens, None
    settings = b.reasoning, b.reasoning_ids, b.temperature, b.top_p
    return scores, *ops.speculate_verify(logits, tokens, b.starts, b.drafts, *state, *settings, *verification)

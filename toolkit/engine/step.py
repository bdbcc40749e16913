"""One step, in two halves that can each run alone. Only ops, and no host read, so that it can be captured."""

from collections.abc import Callable, Sequence

from torch import Tensor

from graphswitch import ops
from graphswitch.models.decoder import LayerCache, Step

from .batch import Batch

Forward = Callable[[Step, Sequence[LayerCache]], Tensor]


def score(
    forward: Forward, cache: Sequence[LayerCache], b: Batch, block_size: int, tokens: int
) -> tuple[Tensor, Tensor]:
    """Compute the rows' queries, packed into `tokens` places. Returns logits before and after the penalties."""
    packed = ops.pack_tokens(b.history, b.computed, b.query_lens, b.block_tables, block_size, tokens)
    logits = forward(Step(*packed, b.block_tables), cache)
    penalties = b.repetition, b.frequency, b.presence, b.banned_ids, b.banned_until
    return logits, ops.apply_penalties(logits, b.history, b.lengths, b.prompt_lens, *penalties)


def sample(logits: Tensor, b: Batch) -> tuple[Tensor, Tensor]:
    """Pick each row's token and advance the batch. Returns the scores that were picked from, and the tokens."""
    scores = ops.filter_logits(logits, b.temperature, b.top_k, b.top_p, b.min_p)
    tokens = ops.sample_tokens(scores, b.temperature, b.seeds, b.lengths)
    state = b.history, b.lengths, b.computed, b.query_lens, b.finish
    ops.update_state(tokens, *state, b.prompt_lens, b.max_lengths, b.end_ids, b.stops)
    return scores, tokens

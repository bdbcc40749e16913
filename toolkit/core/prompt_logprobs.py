"""The log-probability of each of a prompt's own tokens."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from graphswitch.ops.logprobs import token_logprobs
from graphswitch.ops.runtime.integers import round_up
from graphswitch.ops.runtime.scope import on_kernels

from .kv.prefix_cache import PrefixCache
from .request import PromptLogits, Request

_ROWS = 128  # of logits at a time


def collect_prompt_logprobs(request: Request, prefixes: PrefixCache, logits_of: Callable[[Tensor], Tensor]) -> None:
    """Score what the request has computed or reused since the last call. Position i scores token i + 1.

    Until the prompt's end, only whole blocks are scored, so that each can be kept and found again.
    """
    collected, hidden = request.collected.prompt_logprobs, request.collected.prompt_hidden
    assert collected is not None and hidden is not None
    if isinstance(hidden, PromptLogits):
        collected += _from_logits(request, hidden, len(collected))
        return
    known, size, last = prefixes.cache.logprobs, prefixes.cache.block_size, request.prompt_len - 1
    end = last if request.kv.computed >= last else request.kv.computed // size * size
    if len(collected) >= end:
        return
    alternatives = request.collected.prompt_alternatives
    keys: dict[int, Hashable] = {
        start: (key, request.tokens[start + size], alternatives)
        for start, key in zip(range(0, end - size + 1, size), prefixes.block_keys(request), strict=False)
    }
    while (first := len(collected)) < end:
        if (scores := known.get(keys.get(first))) is None:
            stop = min(first + round_up(_ROWS, size), end)
            logits = logits_of(hidden.states[first:stop])
            scores = logprobs_of(logits, request.tokens[first + 1 : stop + 1], alternatives)
            for start in range(first, stop, size):
                if start in keys:
                    known.put(keys[start], *(each[start - first :][:size] for each in scores))
        collected += _by_token(scores)


def _from_logits(request: Request, kept: PromptLogits, first: int) -> list[tuple[float, dict[int, float]]]:
    """The positions from `first` on. After a preemption, earlier ones come again."""
    logits = kept.states[first - kept.start : request.prompt_len - 1 - kept.start]
    kept.write(0, torch.empty(0, 0))
    if not len(logits):
        return []
    token_ids = request.tokens[first + 1 : first + 1 + len(logits)]
    return _by_token(logprobs_of(logits, token_ids, request.collected.prompt_alternatives))


def _by_token(scores: tuple[Tensor, ...]) -> list[tuple[float, dict[int, float]]]:
    rows = zip(*(each.tolist() for each in scores), strict=True)
    return [(own, dict(zip(ids, values, strict=True))) for own, values, ids in rows]


def logprobs_of(logits: Tensor, token_ids: list[int], alternatives: int) -> tuple[Tensor, ...]:
    """As `token_logprobs`, with the same bits in every mode."""
    with on_kernels():
        tokens = torch.tensor(token_ids, device=logits.device)
        return token_logprobs(logits, tokens, min(alternatives, logits.shape[1]))

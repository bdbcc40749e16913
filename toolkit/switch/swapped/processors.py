"""transformers' processors that ban tokens, with the same results. Theirs search the whole vocabulary at each step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphswitch.models import internals
from graphswitch.models.inspection.provenance import is_library_code

# The ids that each bans once the text has this length. They are read at each step, as Whisper changes its own.
_BANNED: dict[type, Callable[[Any, int], Tensor | None]] = {
    internals.SuppressTokensLogitsProcessor: lambda p, length: p.suppress_tokens,
    internals.SuppressTokensAtBeginLogitsProcessor: lambda p, length: (
        p.begin_suppress_tokens if length == p.begin_index else None
    ),
    internals.MinLengthLogitsProcessor: lambda p, length: p.eos_token_id if length < p.min_length else None,
    internals.MinNewTokensLengthLogitsProcessor: lambda p, length: (
        p.eos_token_id if length - p.prompt_length_to_skip < p.min_new_tokens else None
    ),
}


def with_quick_bans(processors: Any) -> Any:
    if type(processors) is not internals.LogitsProcessorList:
        return processors
    return internals.LogitsProcessorList(_Ban(each) if _is_known(each) else each for each in processors)


def _is_known(processor: Any) -> bool:
    return type(processor) in _BANNED and is_library_code(type(processor).__call__)


class _Ban:
    def __init__(self, processor: Any) -> None:
        self._stock, self._banned = processor, partial(_BANNED[type(processor)], processor)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        if not scores.is_cpu:  # where picking the ids in range would wait for the device
            return self._stock(input_ids, scores)
        if (ids := self._banned(input_ids.shape[-1])) is None:
            return scores.clone()  # a later processor may write to it, and the caller may have kept the logits
        ids = ids.flatten().to("cpu", torch.int64)
        return scores.index_fill(-1, ids[(ids >= 0) & (ids < scores.shape[-1])], -torch.inf)

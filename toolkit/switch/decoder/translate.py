"""Turns transformers' logits processors and stopping criteria into settings for our ops, where that is exact."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphswitch.core.request import FOREVER, NoValidToken, Settings
from graphswitch.models import internals
from graphswitch.models.internals import LogitsProcessorList

from .call import Call

_WARPERS = (  # last first, as `filter_logits` applies them
    (internals.MinPLogitsWarper, "min_p"),
    (internals.TopPLogitsWarper, "top_p"),
    (internals.TopKLogitsWarper, "top_k"),
    (internals.TemperatureLogitsWarper, "temperature"),
)


def refuse_nan(ids: Tensor, scores: Tensor) -> Tensor:
    """A logits processor. Our own loop does as much without calling it."""
    if scores.isnan().any():
        raise NoValidToken
    return scores


def translate_processors(call: Call) -> tuple[Settings, LogitsProcessorList]:
    """Our ops take the penalties at the front of the list and the warpers at its end. Returns the rest too."""
    rest = [processor for processor in call.processors if processor is not refuse_nan]
    settings = Settings(temperature=1.0 if call.config.do_sample else 0.0, refuses_nan=refuse_nan in call.processors)
    while rest and (extended := _with_penalty(settings, rest[0], call.mask)) is not None:
        settings, rest = extended, rest[1:]
    if call.config.do_sample:
        for kind, name in _WARPERS:
            if rest and type(rest[-1]) is kind and _is_plain(rest[-1]):
                value = getattr(rest.pop(), name)
                settings = replace(settings, **{name: min(value, FOREVER)})
    return settings, LogitsProcessorList(rest)


def with_stopping(settings: Settings, call: Call) -> tuple[Settings, bool]:
    """The settings with the call's criteria as stop flags, and whether some have to run in Python."""
    needs_python = False
    for criterion in call.criteria:
        if type(criterion) is internals.MaxLengthCriteria:
            allowed = max(1, criterion.max_length - call.input_ids.shape[1])
            settings = replace(settings, max_new_tokens=math.ceil(min(settings.max_new_tokens, allowed)))
        elif type(criterion) is internals.EosTokenCriteria:
            settings = replace(settings, end_ids=settings.end_ids + _ids(criterion.eos_token_id))
        else:
            needs_python = True
    return settings, needs_python


def _with_penalty(settings: Settings, processor: Any, mask: Tensor) -> Settings | None:
    """The settings with this processor folded in, or None if the ops cannot do exactly what it does."""
    width = mask.shape[1]
    if type(processor) is internals.RepetitionPenaltyLogitsProcessor:
        # Ours never sees padding, so it matches only a processor that skips exactly the padding.
        ignored = processor.prompt_ignore_length
        skipped = torch.as_tensor(0 if ignored is None else ignored, device=mask.device)
        counted = torch.arange(width, device=mask.device) >= skipped.view(-1, 1)
        exact = len(counted) in (1, len(mask)) and bool((counted == mask).all()) and bool((skipped < width).all())
        is_first = settings.repetition_penalty == 1
        return replace(settings, repetition_penalty=processor.penalty) if exact and is_first else None
    if type(processor) is internals.MinLengthLogitsProcessor:
        ids, until = processor.eos_token_id, processor.min_length - width
    elif type(processor) is internals.MinNewTokensLengthLogitsProcessor:
        ids, until = processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens - width
    elif type(processor) is internals.SuppressTokensLogitsProcessor:
        ids, until = processor.suppress_tokens, FOREVER
    else:
        return None
    bans = dict(settings.bans)
    bans |= {id_: min(max(until, bans.get(id_, 0)), FOREVER) for id_ in _ids(ids)}
    return replace(settings, bans=tuple(bans.items()))


def _is_plain(warper: Any) -> bool:
    if type(warper) is internals.TemperatureLogitsWarper:
        return bool(warper.temperature > 1e-30)  # smaller ones may be 0 in float32, which to us means greedy
    return bool(warper.filter_value == -torch.inf and warper.min_tokens_to_keep == 1)


def _ids(ids: Tensor) -> tuple[int, ...]:
    return tuple(ids.flatten().long().tolist())

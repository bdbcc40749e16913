"""A user's settings into the core's."""

from collections.abc import Sequence

from graphswitch.core.request import FOREVER, Settings

from . import checks
from .grammars import grammar_of
from .params import ReplyParams, SamplingParams

_MIN_TEMPERATURE = 1e-30  # logits divided by less may overflow float32


def settings_for(
    params: SamplingParams, max_new_tokens: int, vocab: int, end_ids: Sequence[int], suppressed_ids: Sequence[int]
) -> Settings:
    """Raises ValueError if they do not suit the model."""
    for name in ("stop_token_ids", "banned_token_ids", "after_think_ids"):
        checks.in_vocabulary(name, getattr(params, name), vocab)
    checks.in_vocabulary("stop_sequences", (id_ for ids in params.stop_sequences for id_ in ids), vocab)
    checks.in_vocabulary("logit_bias", biases := dict(params.logit_bias), vocab)
    think_end, newline = (-1 if id_ is None else id_ for id_ in (params.think_end_id, params.think_newline_id))
    checks.in_vocabulary("think_end_id or think_newline_id", (think_end, newline), vocab)
    all_end_ids = tuple(params.stop_token_ids) if params.ignore_eos else (*end_ids, *params.stop_token_ids)
    if isinstance(params, ReplyParams):
        all_end_ids += tuple(id_ for id_ in params.turn_end_ids if id_ not in all_end_ids)
    bans = dict.fromkeys(all_end_ids, params.min_new_tokens) if params.min_new_tokens else {}
    bans |= dict.fromkeys(params.banned_token_ids, FOREVER)
    bans |= {id_: FOREVER for id_ in suppressed_ids if id_ < vocab}
    if all(id_ in bans for id_ in params.after_think_ids or range(vocab)):
        raise ValueError("banned_token_ids and min_new_tokens leave no token to pick")
    return Settings(
        max_new_tokens=max_new_tokens,
        temperature=max(params.temperature, _MIN_TEMPERATURE) if params.temperature else 0.0,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        bans=tuple(bans.items()),
        end_ids=all_end_ids,
        stops=tuple(map(tuple, params.stop_sequences)),
        reasoning_ids=(think_end, newline),
        ids_after_reasoning=tuple(params.after_think_ids),
        biases=tuple(biases.items()),
        grammar=grammar_of(params),
        model_end_ids=tuple(end_ids),
        refuses_nan=True,
    )

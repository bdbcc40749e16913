"""From a user's prompt and settings to a request that is sure to be able to run."""

import time
from typing import Any

from graphswitch.core.request import Collected, PromptHidden, PromptLogits, Request, RequestOptions
from graphswitch.models.protocol import ModelSpec
from graphswitch.ops.runtime.integers import ceil_div

from . import checks
from .config import EngineConfig
from .grammars import grammar_of
from .loader import ModelLoader
from .params import SamplingParams
from .prompts import MAX_CONTEXT_LENGTH
from .settings import settings_for

AS_MANY_AS_FIT = checks.LARGEST
"""As `max_new_tokens`, this is not refused for being more than the cache holds."""


def context_of(spec: ModelSpec) -> int:
    return spec.context or MAX_CONTEXT_LENGTH


def checked_params(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise TypeError(f"params must be a gs.SamplingParams, not {type(params).__name__}")
    return params or SamplingParams()


def new_request(
    ids: list[int], params: SamplingParams, loader: ModelLoader, spec: ModelSpec, config: EngineConfig
) -> Request:
    if params.stop and loader.tokenizer is None:
        raise ValueError("stop strings need a tokenizer; give the engine one, or use stop_sequences")
    is_scored = params.prompt_logprobs is not None
    if params.hidden_states and not spec.is_built_in:
        raise ValueError("hidden_states cannot be had from a model that runs its own code")
    scored_from: PromptHidden | PromptLogits | None = None
    if is_scored:
        scored_from = PromptHidden(len(ids)) if spec.is_built_in else PromptLogits()
    checks.in_vocabulary("the prompt", ids, spec.vocab)
    new_tokens = min(params.max_new_tokens, context_of(spec) - len(ids))
    if params.max_new_tokens == AS_MANY_AS_FIT:
        new_tokens = min(new_tokens, max(config.num_blocks * config.block_size - len(ids), 1))
    cached = len(ids) + (0 if config.rule.one_step_stop else new_tokens - 1)
    if (blocks := ceil_div(cached, config.block_size)) > config.num_blocks:
        raise ValueError(
            f"a prompt of {len(ids):,} tokens with {new_tokens:,} more needs {blocks:,} blocks of "
            f"{config.block_size}, but the cache has {config.num_blocks:,}; "
            "lower max_new_tokens or raise num_blocks"
        )
    seed = 0 if params.seed is None else (params.seed + 2**63) % 2**64 - 2**63  # the same bits, as an int64
    end_ids = loader.end_ids if grammar_of(params) is None else loader.grammars.end_ids(loader.end_ids)
    request = Request(
        ids,
        settings_for(params, new_tokens, spec.vocab, end_ids, loader.suppressed_ids),
        seed,
        options=RequestOptions(
            is_processed=bool(params.logits_processors),
            runs_ahead=True,
            takes_prefix=not params.hidden_states and not isinstance(scored_from, PromptLogits),
            salt=params.cache_salt,
            adapter=loader.adapters.chosen(params.adapter),
        ),
        collected=Collected(
            logits=None if params.logprobs is None else [],
            hidden=[] if params.hidden_states else None,
            prompt_hidden=scored_from,
            prompt_logprobs=[] if is_scored else None,
            prompt_alternatives=params.prompt_logprobs or 0,
        ),
    )
    request.matcher = loader.grammars.new_matcher(request, spec.vocab)
    request.last_token_time = time.perf_counter()
    return request

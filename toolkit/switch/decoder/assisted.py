"""transformers' `prompt_lookup_num_tokens` and `assistant_model`, as drafts for our loop."""

from dataclasses import replace
from typing import Any

from torch import nn

from graphswitch.core.drafts.fixed import FixedSpeculator
from graphswitch.core.drafts.proposers import MAX_NGRAM_LENGTH, DraftModel, PromptLookup
from graphswitch.core.sharing import core_of
from graphswitch.core.speculation import MAX_DRAFTS
from graphswitch.models.borrowing import load
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import current_quantisation

from .call import Call, prepare

_OTHER_KINDS = ("assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type")


def prepare_assisted(
    model: nn.Module,
    *args: Any,
    inputs_tensor: Any = None,
    assistant_model: nn.Module | None = None,
    assistant_tokenizer: Any = None,
    **kwargs: Any,
) -> Call:
    """Takes the arguments of `GenerationMixin._assisted_decoding`."""
    call = prepare(model, *args, **kwargs)
    config, device = call.config, call.model.spec.device
    asked = {name: getattr(config, name, None) for name in _OTHER_KINDS} | {"assistant_tokenizer": assistant_tokenizer}
    for name, value in asked.items():
        if value is not None and value is not False:
            raise Unsupported(f"assisted generation with {name} is not supported")
    if len(call.input_ids) > 1:
        raise ValueError("assisted generate is only supported for batch_size = 1")
    if call.cache_name is None:
        raise Unsupported("assisted generation needs use_cache=True")
    if (max_drafts := config.prompt_lookup_num_tokens) is not None:
        ngram_length = config.max_matching_ngram_size or MAX_NGRAM_LENGTH
        if max_drafts <= 0 or ngram_length <= 0:
            raise ValueError("prompt_lookup_num_tokens and max_matching_ngram_size must be at least 1")
        return replace(call, speculator=FixedSpeculator(PromptLookup(ngram_length), device, max_drafts))
    if assistant_model is None:
        raise Unsupported("this kind of assisted generation is not supported")
    try:
        drafter = load(assistant_model, current_quantisation(), afresh=True)
    except Unsupported as unsupported:
        raise Unsupported(f"in the assistant model, {unsupported}") from None
    proposer = DraftModel(drafter, core_of(assistant_model, drafter.spec, "draft"), call.model)
    return replace(call, speculator=FixedSpeculator(proposer, device, config.num_assistant_tokens or MAX_DRAFTS))

"""What graphswitch takes from transformers to run a model, and all that it takes from below the top level.

A later version may remove or change any of it, and importing this must not fail. If something that running a model
needs is gone, a placeholder takes its place, and `incompatibility` gives the reason to fall back. What only one feature
needs is found when that feature uses it.
"""

import inspect
from importlib import import_module
from typing import TYPE_CHECKING, Any

import transformers

from graphswitch.ops.runtime import torch_internals

TESTED_VERSION = "5.27.1"
_changed: list[str] = []


class UnknownTransformers(ValueError):
    """A feature that cannot fall back needs something that the installed transformers lacks."""


def reason_for(name: str) -> str:
    advice = f"install transformers {TESTED_VERSION}, with which this graphswitch is tested"
    return f"transformers {transformers.__version__} lacks or has changed its {name}; {advice}"


def incompatibility() -> str | None:
    """Why no model of transformers' can run on our ops, or None if they can."""
    return reason_for(_changed[0]) if _changed else torch_internals.incompatibility()


def _find(module: str, name: str) -> Any:
    """None if it is gone. Any other failure of the import, such as a missing dependency, is raised as it is."""
    if not module:
        return getattr(transformers, name, None)
    try:
        home = import_module(f"transformers.{module}")
    except ModuleNotFoundError as error:
        if not f"transformers.{module}.".startswith(f"{error.name}."):
            raise
        return None
    return getattr(home, name, None) if name else home


def _takes(method: Any, arguments: int) -> bool:
    try:
        inspect.signature(method).bind("self", *range(arguments))
    except TypeError:
        return False
    return True


def _has(found: Any, attribute: str) -> bool:
    """A class has the attributes that it gives to its instances, too."""
    assigned = getattr(getattr(found.__init__, "__code__", None), "co_names", ())
    return hasattr(found, attribute) or attribute in assigned


def _needed(module: str, name: str = "", *attributes: str, **methods: int) -> Any:
    """Each method comes with the number of arguments that it is called with. A placeholder is an empty class."""
    found, path = _find(module, name), f"{module}.{name}".strip(".")
    changed = [f"{path}.{each}" for each in attributes if not _has(found, each)]
    changed += [f"{path}.{each}" for each, count in methods.items() if not _takes(getattr(found, each, None), count)]
    if found is not None and not changed:
        return found
    _changed.append(path if found is None else changed[0])
    return type(name, (), dict.fromkeys(methods))


DynamicLayer = _needed("cache_utils", "DynamicLayer", update=2, lazy_initialization=2, crop=1)
DynamicSlidingWindowLayer = _needed("cache_utils", "DynamicSlidingWindowLayer", update=2, lazy_initialization=2, crop=1)
LinearAttentionLayer = _needed("cache_utils", "LinearAttentionLayer", update_conv_state=1, update_recurrent_state=1)
GenerateDecoderOnlyOutput = _needed("generation.utils", "GenerateDecoderOnlyOutput")
causal_mask_function = _needed("masking_utils", "causal_mask_function")
BaseModelOutputWithPast = _needed("modeling_outputs", "BaseModelOutputWithPast")
CausalLMOutputWithPast = _needed("modeling_outputs", "CausalLMOutputWithPast")
ROPE_INIT_FUNCTIONS = _needed("modeling_rope_utils", "ROPE_INIT_FUNCTIONS")
ALL_ATTENTION_FUNCTIONS = _needed("modeling_utils", "ALL_ATTENTION_FUNCTIONS", "_global_mapping", "_local_mapping")
EncoderDecoderCache = _needed("cache_utils", "EncoderDecoderCache", reorder_cache=1)
import_utils = _needed("utils.import_utils")

if TYPE_CHECKING:
    from transformers import AttentionInterface as AttentionInterface
    from transformers import AttentionMaskInterface as AttentionMaskInterface
    from transformers import Cache as Cache
    from transformers import DynamicCache as DynamicCache
    from transformers import GenerationConfig as GenerationConfig
    from transformers import GenerationMixin as GenerationMixin
    from transformers import LogitsProcessorList as LogitsProcessorList
    from transformers import PreTrainedConfig as PreTrainedConfig
    from transformers import PreTrainedModel as PreTrainedModel
    from transformers import PreTrainedTokenizerBase as PreTrainedTokenizerBase
    from transformers import StoppingCriteriaList as StoppingCriteriaList
else:
    AttentionInterface = _needed("", "AttentionInterface")
    AttentionMaskInterface = _needed("", "AttentionMaskInterface")
    Cache = _needed("", "Cache")
    DynamicCache = _needed("", "DynamicCache")
    GenerationConfig = _needed("", "GenerationConfig")
    GenerationMixin = _needed("", "GenerationMixin")
    LogitsProcessorList = _needed("", "LogitsProcessorList")
    PreTrainedConfig = _needed("", "PreTrainedConfig")
    PreTrainedModel = _needed("", "PreTrainedModel")
    PreTrainedTokenizerBase = _needed("", "PreTrainedTokenizerBase")
    StoppingCriteriaList = _needed("", "StoppingCriteriaList")

_FILTER = "filter_value", "min_tokens_to_keep"
EosTokenCriteria = _needed("", "EosTokenCriteria", "eos_token_id")
MaxLengthCriteria = _needed("", "MaxLengthCriteria", "max_length")
MinLengthLogitsProcessor = _needed("", "MinLengthLogitsProcessor", "eos_token_id", "min_length")
MinNewTokensLengthLogitsProcessor = _needed(
    "", "MinNewTokensLengthLogitsProcessor", "eos_token_id", "min_new_tokens", "prompt_length_to_skip"
)
RepetitionPenaltyLogitsProcessor = _needed("", "RepetitionPenaltyLogitsProcessor", "penalty", "prompt_ignore_length")
SuppressTokensLogitsProcessor = _needed("", "SuppressTokensLogitsProcessor", "suppress_tokens")
SuppressTokensAtBeginLogitsProcessor = _needed(
    "", "SuppressTokensAtBeginLogitsProcessor", "begin_suppress_tokens", "begin_index"
)
TemperatureLogitsWarper = _needed("", "TemperatureLogitsWarper", "temperature")
TopKLogitsWarper = _needed("", "TopKLogitsWarper", "top_k", *_FILTER)
TopPLogitsWarper = _needed("", "TopPLogitsWarper", "top_p", *_FILTER)
MinPLogitsWarper = _needed("", "MinPLogitsWarper", "min_p", *_FILTER)

_FOUND_ON_USE = {
    "get_model_conversion_mapping": "conversion_mapping",
    "WeightConverter": "core_model_loading",
    "WeightRenaming": "core_model_loading",
    "rename_source_key": "core_model_loading",
    "revert_weight_conversion": "core_model_loading",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "models.auto.modeling_auto",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES": "models.auto.modeling_auto",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES": "models.auto.modeling_auto",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": "models.auto.modeling_auto",
    "cached_file": "utils.hub",
    "list_repo_templates": "utils.hub",
    "find_adapter_config_file": "utils.peft_utils",
}


def __getattr__(name: str) -> Any:
    """Write `internals.cached_file` where it is used. `from .internals import cached_file` would raise at import."""
    if name not in _FOUND_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (found := _find(_FOUND_ON_USE[name], name)) is None:
        raise UnknownTransformers(reason_for(f"{_FOUND_ON_USE[name]}.{name}"))
    return found

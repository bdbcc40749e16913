"""The one decoder, and the descriptions that read a transformers model into it."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import GPT2LMHeadModel, LlamaForCausalLM

from .decoder import Decoder
from .gpt2 import describe_gpt2
from .llama import describe_llama
from .reading import Unsupported, check_untouched, check_weights

_DESCRIPTIONS: dict[type, Callable[[Any], Decoder]] = {
    LlamaForCausalLM: describe_llama,
    GPT2LMHeadModel: describe_gpt2,
}


def read_model(model: nn.Module) -> Decoder:
    """A decoder over the model's own tensors, as they are now. Raises Unsupported if it could differ from stock.

    Weights can change without a trace (`weight.data += x`), so this is done afresh for each call.
    """
    if type(model) not in _DESCRIPTIONS:
        known = ", ".join(architecture.__name__ for architecture in _DESCRIPTIONS)
        raise Unsupported(f"{type(model).__name__} is not a supported architecture; those are {known}")
    check_untouched(model)
    decoder = _DESCRIPTIONS[type(model)](model)
    check_weights(decoder)
    return decoder

"""Runs a call of an encoder's body on the built-in encoder, and gives back what stock transformers would."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from graphswitch.models.encoders.families import Family
from graphswitch.models.encoders.loading import Layers, load_layers
from graphswitch.models.encoders.packing import Batch, Seen
from graphswitch.models.quantised.quantising import quantised_parts, rounding_of
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import Scope
from graphswitch.switch.arguments import asks_for_something, named_arguments
from graphswitch.switch.decoder.checks import check_torch_state
from graphswitch.switch.swapped.dispatch import with_swap
from graphswitch.switch.swapped.heavy_ops import Swap
from graphswitch.switch.swapped.limits import INVARIANT

_FROM_THE_CONFIG = ("return_dict", "output_hidden_states", "output_attentions")
_HONOURED = ("attention_mask", "position_ids", "return_dict", "output_hidden_states")
_IGNORED_BY_STOCK = ("use_cache", "token_type_ids", "num_items_in_batch")


def prepare_encoding(
    family: Family, args: tuple[Any, ...], kwargs: dict[str, Any], seen: Seen, scope: Scope
) -> Callable[[], Any]:
    """Raises Unsupported before anything has run. `seen` is what the caller reads of the last hidden states."""
    check_torch_state()
    given = _checked_arguments(family, args, kwargs)
    batch = Batch(_mask_of(given), Seen.ALL if given.get("output_hidden_states") else seen)
    return partial(_encode, family, load_layers(family), given, batch, scope)


def _encode(family: Family, layers: Layers, given: dict[str, Any], batch: Batch, scope: Scope) -> Any:
    model, all_layers = family.model, bool(given.get("output_hidden_states"))
    embeddings = model.embeddings(**{name: given.get(name) for name in family.inputs})
    positions = family.positions(embeddings, given.get("position_ids"))
    if kind := rounding_of(scope.quantize):
        layers = quantised_parts(layers, kind)
    with scope.inner("eager" if scope.is_fast else scope.mode):  # compiled norms would not be batch-invariant
        states = batch.run(embeddings, layers, positions, all_layers)
    fields: dict[str, Any] = {"last_hidden_state": states[-1]}
    if (pooler := getattr(model, "pooler", None)) is not None:
        swap = Swap(INVARIANT, copies=None, takes_bmm_and_conv=False)
        fields["pooler_output"] = with_swap(swap, partial(pooler, states[-1]))
    if all_layers:
        fields["hidden_states"] = embeddings, *states
    output = getattr(sys.modules[type(model).__module__], family.output)(**fields)
    return output if given["return_dict"] else family.as_tuple(output)


def _checked_arguments(family: Family, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that are not None, over the config's defaults."""
    if (named := named_arguments(family.model, args, kwargs)) is None:
        raise Unsupported("the call's arguments do not fit the model's forward")
    given = {name: getattr(family.model.config, name) for name in _FROM_THE_CONFIG}
    given |= {name: value for name, value in named.items() if value is not None}
    for name, value in given.items():
        if name not in (*family.inputs, *_HONOURED, *_IGNORED_BY_STOCK) and asks_for_something(name, value):
            raise Unsupported(f"the argument {name} is not supported")
    if type(given.get("output_hidden_states")) not in (bool, type(None)):
        raise Unsupported("output_hidden_states picks some of the layers")
    return given


def _mask_of(given: dict[str, Any]) -> Any:
    ids, embeds, mask = given.get("input_ids"), given.get("inputs_embeds"), given.get("attention_mask")
    tokens, rank = (embeds, 3) if ids is None else (ids, 2)
    if (ids is None) == (embeds is None) or type(tokens) is not Tensor or tokens.ndim != rank or not tokens.numel():
        raise Unsupported("it is not given one batch of ids or of embeddings")
    if mask is None and "position_ids" in given:
        raise Unsupported("position_ids without a mask may mark packed sequences")
    if mask is None:
        return np.ones(tokens.shape[:2], bool)
    if type(mask) is not Tensor or mask.shape != tokens.shape[:2] or not mask.is_cpu:
        raise Unsupported("its attention_mask is not one number for each token")
    return mask.bool().numpy()

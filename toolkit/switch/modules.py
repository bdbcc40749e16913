"""What a module that is no model of transformers' is, as far as picking its way goes."""

import inspect
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from graphswitch.graphs.capture import is_captured
from graphswitch.models.encoders.families import family_of
from graphswitch.models.inspection.reading import is_hooked, walk
from graphswitch.models.internals import PreTrainedModel
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.torch_internals import own_modules, own_parameters

_LIBRARIES = ("transformers", "peft", "sentence_transformers")


class Kind(NamedTuple):
    holds_model: bool  # of transformers', which picks its own way
    holds_encoder: bool
    has_weights: bool
    has_work: bool  # that our ops could take, apart from that of the model that it holds
    why_not_traced: str | None


def kind_of(module: nn.Module, scope: Scope) -> Kind:
    """It is found once in a scope. If the module changes meanwhile, it may run in a slower way, but never wrongly."""
    kinds: WeakKeyDictionary[nn.Module, Kind] | None = scope.kept.get(__name__)
    if kinds is None:
        kinds = scope.kept[__name__] = WeakKeyDictionary()
    if (kind := kinds.get(module)) is None:
        kind = kinds[module] = _kind(module)
    return kind


def _kind(module: nn.Module) -> Kind:
    parts = list(walk(module))
    models = [part for part in parts if isinstance(part, PreTrainedModel)]
    package = type(module).__module__.partition(".")[0]
    has_weights = any(map(own_parameters, parts))
    if models or (type(module).__module__.startswith("torch.nn.") and not own_modules(module)):
        has_work = _has_a_matrix(module)
    else:  # a user's own code may call anything
        has_work = package not in _LIBRARIES or any(map(_has_a_matrix, parts))
    why_not_traced = None
    if models or type(module).__module__.startswith("transformers."):
        why_not_traced = "it is a part of a transformers model, or holds one"
    elif is_captured(module.forward):
        why_not_traced = "its forward has gs.capture, which does that"
    elif not has_weights:
        why_not_traced = "it has no weights"
    return Kind(bool(models), any(map(family_of, models)), has_weights, has_work, why_not_traced)


def _has_a_matrix(module: nn.Module) -> bool:
    weights = () if isinstance(module, nn.Embedding) else own_parameters(module).values()
    return any(weight is not None and weight.ndim > 1 for weight in weights)


def is_plain_head(module: nn.Module) -> bool:
    """Whether all of its sums are linear layers', so that it is batch-invariant if those are."""
    kind = type(module)
    return kind is nn.Linear or (kind.__name__ == "Dense" and kind.__module__.startswith("sentence_transformers."))


def switches_gradients_off(module: Any) -> bool:
    """Whether its `forward` is decorated with `no_grad` or `inference_mode`, and no hook runs outside that."""
    forward = getattr(module.forward, "__func__", None)
    if not hasattr(forward, "__wrapped__") or not inspect.isfunction(forward) or is_hooked(module):
        return False
    block = getattr(inspect.getclosurevars(forward).nonlocals.get("ctx_factory"), "__self__", None)
    return isinstance(block, torch.no_grad) or (isinstance(block, torch.inference_mode) and block.mode)

"""A described architecture without its output layer, as a classifier, a subclass or a direct `forward` calls it."""

import sys
from functools import cache
from typing import Any

import torch
from torch import nn

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.architectures.multimodal import Multimodal
from graphswitch.models.inspection.registry import DESCRIPTIONS, IS_BODY_ONLY
from graphswitch.models.side_table import kept_for
from graphswitch.models.unsupported import Unsupported


def is_described_body(model: Any) -> bool:
    """Whether it has no head, and is defined beside a class that has a description and its kind of config."""
    kind = _class_with_head(model)
    return kind is not None and model.base_model is model and isinstance(model.config, kind.config_class)


def with_head(body: Any) -> Any:
    """The whole model that a description reads, with an output layer of one row, for a step to sample from.

    Its body shares all attributes with the real one, and does not keep that alive.
    """
    weight = getattr(body.get_input_embeddings(), "weight", None)
    if type(weight) is not nn.Parameter or not weight.is_floating_point():
        raise Unsupported("its embedding is not a plain one")

    def make() -> Any:
        whole, mirror = object.__new__(_class_with_head(body)), object.__new__(type(body))
        mirror.__dict__ = vars(body)
        nn.Module.__init__(whole)
        whole.config, whole.training = body.config, False
        setattr(whole, IS_BODY_ONLY, True)
        setattr(whole, whole.base_model_prefix, mirror)
        whole.lm_head = nn.Linear(weight.shape[1], 1, bias=False, device="meta")
        return whole

    def is_valid(whole: Any) -> bool:
        return whole.config is body.config and type(whole.base_model) is type(body)

    whole = kept_for(body, "with head", make, is_valid)
    if (whole.lm_head.weight.dtype, whole.lm_head.weight.device) != (weight.dtype, weight.device):
        with outside_inference_mode():
            whole.lm_head.weight = nn.Parameter(torch.zeros_like(weight[:1]), requires_grad=False)
    return whole


def _class_with_head(model: Any) -> Any:
    return _defined_in(type(model).__module__, tuple(DESCRIPTIONS))


@cache
def _defined_in(home: str, names: tuple[str, ...]) -> Any:
    neighbours = getattr(sys.modules.get(home), "__dict__", {})
    names = tuple(name for name in names if not issubclass(DESCRIPTIONS[name], Multimodal))
    found = (neighbours[name] for name in names if getattr(neighbours.get(name), "__module__", None) == home)
    return next(found, None) if home.startswith("transformers.") else None

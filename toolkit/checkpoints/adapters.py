"""Reads a LoRA adapter for a model that is open already, in whatever form that has its own weights."""

import copy
import os
from importlib.util import find_spec
from typing import Any

import torch

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.adapter_pool import linears_in
from graphswitch.models.inspection.registry import described
from graphswitch.models.parts import Linear
from graphswitch.models.sharding import Place, sharded
from graphswitch.ops.runtime.trees import tensors_in

from .files import adapter_config_file
from .identity import refusing_changes
from .loading import auto_class, loading
from .meta_model import add_adapter, meta_model
from .reader import Checkpoint


def adapted_linears(
    config: Any, dtype: torch.dtype, place: Place | None, name: str | os.PathLike[str] | None
) -> list[Linear]:
    """The linear layers of the model's layers, with only the adapter's weights in memory. With no name they have none.

    PEFT puts the adapter into a model on the meta device, so its settings mean what they mean to PEFT.
    """
    if name is not None and find_spec("peft") is None:
        raise ValueError("an adapter needs PEFT; pip install 'graphswitch[lora]'")
    with outside_inference_mode(), torch.no_grad():
        model = meta_model(copy.deepcopy(config), auto_class(config.to_dict()), dtype, Checkpoint({}))
        if name is not None:
            with refusing_changes(name), loading(name):
                if adapter_config_file(name) is None:
                    raise ValueError("it has no adapter_config.json, so it is no adapter that PEFT has saved")
                add_adapter(model, name)
                _check_all_used(model, linears_in(described(model).layers))
        decoder = described(model)
    return linears_in((decoder if place is None or place.ranks == 1 else sharded(decoder, place)).layers)


def _check_all_used(model: Any, linears: list[Linear]) -> None:
    used = set(map(id, tensors_in([linear.adapters for linear in linears])))
    for key, weight in model.named_parameters():
        if not weight.is_meta and id(weight) not in used:
            raise ValueError(f"it changes {key}, and only LoRA on the decoder's layers can be chosen for each request")
        if not weight.is_meta and not weight.isfinite().all():
            raise ValueError(f"{key} is not finite in {weight.dtype}")

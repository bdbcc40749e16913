"""Loads a user's model onto the built-in encoder, and reads it again only if it has changed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphswitch.eager.cpu import tune_for
from graphswitch.models.inspection.reading import check_parts, check_untouched, refuses_unknown_attributes
from graphswitch.models.inspection.registry import check_settings
from graphswitch.models.inspection.snapshot import Snapshot
from graphswitch.models.quantised.compressed_tensors import holds_codes
from graphswitch.models.readings import Reading
from graphswitch.models.side_table import kept_for
from graphswitch.models.skeleton import Tree
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.trees import tensors_in

from .families import Family
from .forward import EncoderLayer

Layers = tuple[EncoderLayer, ...]


@dataclass
class _Known:
    reading: Callable[[], Reading[Tree] | None] = lambda: None


def load_layers(family: Family) -> Layers:
    """As they are now, on the model's own tensors. Raises Unsupported if the built-in encoder could differ from it."""
    model = family.model
    known = kept_for(model, "encoder", _Known)
    if (reading := known.reading()) is not None and (held := reading.held_by(model)) is not None:
        layers: Layers = reading.tree.filled(reading.sources.tensors(held.tensors))
        return layers
    layers = _read(family)
    tensors: list[Any] = []
    tree = Tree(layers, tensors)
    known.reading = Reading.weakly(Snapshot(model, tensors, counts_writes=False), tree, tensors)
    tune_for(tensors)
    return layers


@refuses_unknown_attributes
def _read(family: Family) -> Layers:
    model = family.model
    check_untouched(model)
    check_settings(type(family), model.config)
    if holds_codes(model):
        raise Unsupported("the built-in encoder does not take weights that are stored quantised")
    if not (layers := family.layers()):
        raise Unsupported("it has no layers")
    weight = next(tensors_in(layers))
    if not weight.is_cpu:
        raise Unsupported("the built-in encoder runs only on the CPU")
    check_parts(layers, weight.dtype, weight.device)
    return layers

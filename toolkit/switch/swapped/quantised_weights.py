"""The quantised copies that stand for a model's weights while it runs its own code."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

from torch import Tensor, UntypedStorage, nn

from graphswitch.eager.cpu import identities
from graphswitch.graphs.identity import placement
from graphswitch.models.inspection.reading import walk
from graphswitch.models.quantised.quantising import BITS, current_copy
from graphswitch.models.weights import WatchedWeights
from graphswitch.ops import Quantised
from graphswitch.ops.runtime.torch_internals import own_parameters, write_count


class QuantisedCopies:
    """As in the built-in decoder, the output layer gets 8 bits, and routers and adapters are kept.

    Each weight's bytes are checked when it is first used, and from then on only its count of writes.
    """

    def __init__(self, model: Any, kind: str) -> None:
        heads = _output_layers(model)
        self._weights: dict[UntypedStorage, tuple[Tensor, int]] = {
            weight.untyped_storage(): (weight, 8 if id(weight) in heads else BITS[kind])
            for name, module in model.named_modules()
            for weight in module.parameters(recurse=False)
            if type(weight) is nn.Parameter and weight.ndim in (2, 3) and not _is_kept(name, module)
        }
        self._watched = WatchedWeights((weight.detach() for weight, _ in self._weights.values()), is_borrowed=True)
        self._state = self._state_of(model)
        self.kind = kind
        self._copies: dict[Hashable, tuple[int, Quantised]] = {}
        self.used: dict[Hashable, Tensor] = {}

    @cached_property
    def version(self) -> Hashable:
        """Copies of one version have the same values."""
        return self.kind, self._watched.values()

    def is_current(self, model: nn.Module) -> bool:
        """A quick check, which misses a write through `.data` that leaves a weight's first bytes alone."""
        return self._state_of(model) == self._state

    def _state_of(self, model: nn.Module) -> object:
        weights = [each for module in walk(model) for each in own_parameters(module).values() if each is not None]
        return identities([], [], weights), self._watched.marks()

    def of(self, matrix: Tensor) -> Quantised | None:
        """For a matrix or a stack of them that is one of the weights, or a view of one."""
        if (found := self._weights.get(matrix.untyped_storage())) is None:
            return None
        (weight, bits), key = found, placement(matrix)
        writes = 0 if weight.is_inference() else write_count(weight)
        if key not in self._copies or self._copies[key][0] != writes:
            self._copies[key] = writes, current_copy(matrix, bits)
        self.used[key] = matrix
        return self._copies[key][1]


def _output_layers(model: Any) -> set[int]:
    """The ids of their weights. In plain PyTorch, such a layer is known by having the shape of an embedding."""
    if hasattr(model, "get_output_embeddings"):
        return {id(getattr(model.get_output_embeddings(), "weight", None))}
    shapes = {module.weight.shape for module in walk(model) if isinstance(module, nn.Embedding)}
    return {id(weight) for weight in model.parameters() if weight.shape in shapes}


def _is_kept(name: str, module: nn.Module) -> bool:
    is_router = name.rpartition(".")[2] in ("gate", "router") or type(module).__name__.endswith(("Router", "Gating"))
    return is_router or ".router." in name or "lora_" in name

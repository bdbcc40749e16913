"""The quantised copies that stand for a model's weights while it runs its own code."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, UntypedStorage, nn

from graphswitch.graphs.identity import placement
from graphswitch.models.quantised.quantising import BITS, current_copy
from graphswitch.ops import Quantised
from graphswitch.ops.runtime.torch_internals import write_count


class QuantisedCopies:
    """As in the built-in decoder, the output layer gets 8 bits, and routers and adapters are kept.

    Each weight's bytes are checked when it is first used, and from then on only its count of writes.
    """

    def __init__(self, model: Any, kind: str) -> None:
        head = (
            getattr(model.get_output_embeddings(), "weight", None) if hasattr(model, "get_output_embeddings") else None
        )
        self._weights: dict[UntypedStorage, tuple[Tensor, int]] = {
            weight.untyped_storage(): (weight, 8 if weight is head else BITS[kind])
            for name, module in model.named_modules()
            for weight in module.parameters(recurse=False)
            if type(weight) is nn.Parameter and weight.ndim in (2, 3) and not _is_kept(name, module)
        }
        self.kind = kind
        self._copies: dict[Hashable, tuple[int, Quantised]] = {}
        self.used: dict[Hashable, Tensor] = {}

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


def _is_kept(name: str, module: nn.Module) -> bool:
    is_router = name.rpartition(".")[2] in ("gate", "router") or type(module).__name__.endswith(("Router", "Gating"))
    return is_router or ".router." in name or "lora_" in name

"""A decoder taken apart into its tensors and all the rest, which keeps no weight alive."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from graphswitch.eager.cpu import identities
from graphswitch.ops import RoutedLowRank
from graphswitch.ops.runtime.trees import tensors_in

from .parts import Decoder, Mixture, MlpAndMixture
from .protocol import StepBytes
from .spec import spec_of
from .weights import digest, prepared_bytes


class Tree:
    """Nested named tuples, such as a decoder, without their tensors.

    Attributes:
        numbers: all that there is to say of them, but for the tensors.
    """

    def __init__(self, parts: tuple[Any, ...], tensors: list[Tensor]) -> None:
        """It adds their tensors to `tensors`, in the order in which `filled` takes them."""
        self._slots: list[Any] = []  # each part's, and empty for a tensor or a tuple
        self._tensor_slots: list[int] = []
        self._tuples: list[tuple[int, Any, Callable[[list[Any]], Any]]] = []  # each comes after its parts
        self.numbers: list[object] = []
        self._take_apart(parts, tensors, self.numbers)

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        slots = self._slots.copy()
        for slot, tensor in zip(self._tensor_slots, tensors, strict=True):
            slots[slot] = tensor
        for slot, kind, parts_in in self._tuples:
            slots[slot] = tuple.__new__(kind, parts_in(slots))
        return slots[-1]

    def _take_apart(self, part: Any, tensors: list[Tensor], numbers: list[object]) -> int:
        """Returns the part's slot. All that there is to say of it, but for its tensors, goes into `numbers`."""
        if isinstance(part, tuple) and part:
            numbers += type(part).__name__, len(part)
            inner = [self._take_apart(each, tensors, numbers) for each in part]
            parts_in = itemgetter(*inner) if len(inner) > 1 else itemgetter(slice(inner[0], inner[0] + 1))
            self._tuples.append((len(self._slots), type(part), parts_in))
            part = None
        elif part is not None and isinstance(part, Tensor):  # the first test is only quicker
            numbers.append(...)
            tensors.append(part)
            self._tensor_slots.append(len(self._slots))
            part = None
        else:
            numbers.append(part)
        self._slots.append(part)
        return len(self._slots) - 1


class Skeleton(Tree):
    """What is known of a decoder for as long as its tensors stay where they are.

    Attributes:
        structure: a digest of the weights' addresses and layouts, the adapters and every number.
    """

    def __init__(self, decoder: Decoder, tensors: list[Tensor]) -> None:
        super().__init__(decoder, tensors)
        self.addresses = identities([], [], tensors)
        self.structure = digest((decoder.device, self.numbers, self.addresses.hex()))
        self.spec = spec_of(decoder)
        self.has_routed_adapters = RoutedLowRank.__name__ in self.numbers
        self.step_bytes: StepBytes | None = None  # until someone asks
        self.weight_bytes = prepared_bytes(tensors)


class Disassembled(NamedTuple):
    skeleton: Skeleton
    tensors: list[Tensor]

    @classmethod
    def of(cls, decoder: Decoder) -> "Disassembled":
        tensors: list[Tensor] = []
        return cls(Skeleton(decoder, tensors), tensors)


def step_bytes_of(decoder: Decoder) -> StepBytes:
    experts, share = 0, 0.0
    for layer in decoder.layers:
        mlp = layer.mlp.mixture if isinstance(layer.mlp, MlpAndMixture) else layer.mlp
        if isinstance(mlp, Mixture):
            experts += _bytes_in((mlp.up, mlp.down))
            share = mlp.router.top_k / len(mlp.router.weight.matrix)
    return StepBytes(_bytes_in((decoder.layers, decoder.head)) - experts, experts, share)


def _bytes_in(parts: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(parts))

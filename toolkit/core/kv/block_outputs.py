"""What the model gave for the tokens of known blocks, so that scoring can reuse a prefix."""

from collections import OrderedDict
from collections.abc import Hashable

from torch import Tensor


class BlockOutputs:
    """Tensors by a key that holds a block's own. It is used only in a core's turn, and nobody writes to a value.

    Attributes:
        limit: in bytes. Past it, the least recently used go.
    """

    def __init__(self) -> None:
        self.limit = self.nbytes = 0
        self._values: OrderedDict[Hashable, tuple[Tensor, ...]] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable) -> tuple[Tensor, ...] | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: Hashable, *tensors: Tensor) -> None:
        """Keep copies of the tensors."""
        if self.get(key) is None and (nbytes := _bytes_of(tensors)) <= self.limit:
            self.shrink(self.limit - nbytes)
            self._values[key] = tuple(tensor.clone() for tensor in tensors)
            self.nbytes += nbytes

    def shrink(self, allowance: int) -> None:
        while self._values and self.nbytes > allowance:
            self.nbytes -= _bytes_of(self._values.popitem(last=False)[1])
        if not self._values:  # an interruption may have upset the count
            self.nbytes = 0

    def clear(self) -> None:
        self._values.clear()
        self.nbytes = 0


def _bytes_of(tensors: tuple[Tensor, ...]) -> int:
    return sum(tensor.nbytes for tensor in tensors)

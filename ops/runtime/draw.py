"""What an op's input description may ask for. `graphswitch.testing` answers with Hypothesis."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Draw(Protocol):
    """A source of arguments for one test case. Tensors come with varied strides and alignment."""

    dtype: torch.dtype
    """The floating type of this case."""

    def size(self, low: int, high: int) -> int:
        """An integer from low to high, both included."""

    def choice(self, options: Sequence[T]) -> T:
        """One of the options."""

    def flag(self) -> bool:
        """True or False."""

    def floats(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        """Normally distributed values, of this case's dtype unless one is given."""

    def integers(self, *shape: int, low: int, end: int) -> Tensor:
        """Values in [low, end), as int64."""

    def permutation(self, size: int) -> Tensor:
        """The numbers below size, shuffled."""

    def place(self, values: Tensor, *, dense: bool = False) -> Tensor:
        """A copy of values in a drawn layout, or a contiguous one if `dense`."""


def draw_per_row(draw: Draw, rows: int, options: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
    """A setting [rows], such as the temperature, with one of the options for each row."""
    return draw.place(torch.tensor([draw.choice(options) for _ in range(rows)], dtype=dtype))

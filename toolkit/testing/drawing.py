"""Answers an op's input description with Hypothesis, so that a failing case shrinks."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from hypothesis import strategies as st
from torch import Tensor

from .layouts import LAYOUTS, arrange

T = TypeVar("T")


class HypothesisDraw:
    """Shapes, layouts and options are drawn one by one. The bulk of the values comes from one drawn seed."""

    def __init__(self, data: st.DataObject, dtypes: Sequence[torch.dtype]) -> None:
        self._data = data
        self.dtype = self.choice(dtypes)
        self._generator = torch.Generator().manual_seed(self.size(0, 2**16))

    def size(self, low: int, high: int) -> int:
        return self._data.draw(st.integers(low, high))

    def choice(self, options: Sequence[T]) -> T:
        return options[self._data.draw(st.sampled_from(range(len(options))))]

    def flag(self) -> bool:
        return self._data.draw(st.booleans())

    def floats(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32) * scale
        return self._arranged(values.to(dtype or self.dtype))

    def integers(self, *shape: int, low: int, end: int) -> Tensor:
        return self._arranged(torch.randint(low, end, shape, generator=self._generator))

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, generator=self._generator)

    def place(self, values: Tensor, *, dense: bool = False) -> Tensor:
        return arrange(values, "contiguous" if dense else self.choice(LAYOUTS[:-1]))

    def _arranged(self, values: Tensor) -> Tensor:
        # A broadcast tensor hides a wrong row index, so it is kept rare; the two usual layouts are common.
        return arrange(values, self.choice(("contiguous", "transposed", *LAYOUTS[:-1]) * 2 + LAYOUTS[-1:]))

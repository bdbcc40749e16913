"""Answers an op's input description with Hypothesis, so that a failing case shrinks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from hypothesis import strategies as st
from torch import Tensor

from graphswitch.ops.runtime.registry import Arguments, Op
from graphswitch.ops.runtime.torch_internals import tree_map_only

from .layouts import WRITABLE_LAYOUTS, arrange

T = TypeVar("T")

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def arguments(op: Op[..., Any], dtypes: Sequence[torch.dtype] = _DTYPES) -> st.SearchStrategy[Arguments]:
    """The Hypothesis strategy of an op's valid arguments, by name, from its input description."""
    describe = op.describe_inputs
    if describe is None:
        raise ValueError(f"{op.name} has no input description; add one with @{op.name}.inputs")

    @st.composite
    def drawn(draw: st.DrawFn) -> Arguments:
        described = describe(HypothesisDraw(draw, dtypes))
        case = dict(zip(op.signature.parameters, op.positional((), described), strict=True))  # with the defaults
        for name in op.mutates:  # a broadcast tensor cannot be written
            case[name] = tree_map_only(Tensor, lambda t: t.contiguous() if 0 in t.stride() else t, case[name])
        return case

    return drawn()


class HypothesisDraw:
    """Shapes, layouts and options are drawn one by one. The bulk of the values comes from one drawn seed."""

    def __init__(self, draw: Callable[[st.SearchStrategy[Any]], Any], dtypes: Sequence[torch.dtype]) -> None:
        self._draw = draw
        self.dtype = self.choice(dtypes)
        self._generator = torch.Generator().manual_seed(self.size(0, 2**16))

    def size(self, low: int, high: int) -> int:
        return int(self._draw(st.integers(low, high)))

    def choice(self, options: Sequence[T]) -> T:
        return options[int(self._draw(st.sampled_from(range(len(options)))))]

    def flag(self) -> bool:
        return bool(self._draw(st.booleans()))

    def floats(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32) * scale
        return self._arranged(values.to(dtype or self.dtype))

    def integers(self, *shape: int, low: int, end: int) -> Tensor:
        return self._arranged(torch.randint(low, end, shape, generator=self._generator))

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, generator=self._generator)

    def place(self, values: Tensor, *, dense: bool = False) -> Tensor:
        return arrange(values, "contiguous" if dense else self.choice(WRITABLE_LAYOUTS))

    def _arranged(self, values: Tensor) -> Tensor:
        # A broadcast tensor hides a wrong row index, so it is kept rare; the two usual layouts are common.
        return arrange(values, self.choice(("contiguous", "transposed", *WRITABLE_LAYOUTS) * 2 + ("broadcast",)))

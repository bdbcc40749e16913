"""Small, fixed inputs from an op's input description, with no need of Hypothesis."""

import random
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from graphswitch.ops.runtime.registry import Arguments, Op, Values

T = TypeVar("T")

_MAX_SEEDS = 2000
_MAX_SAMPLES = 6


def samples_of(op: Op[..., Any], dtype: torch.dtype, suits: Callable[[Values], bool]) -> list[Arguments]:
    """A few drawn calls that `suits` accepts, largest first, on the CPU. No generator of the user's is touched."""
    assert op.describe_inputs is not None
    drawn = (op.positional((), op.describe_inputs(_SeededDraw(seed, dtype))) for seed in range(_MAX_SEEDS))
    found = list(islice((values for values in drawn if values[0].numel() and suits(values)), _MAX_SAMPLES))
    if not found:
        raise LookupError(f"the input description of {op.name} gives no case like this call")
    found.sort(key=lambda values: -values[0].numel())
    return [dict(zip(op.signature.parameters, values, strict=True)) for values in found]


class _SeededDraw:
    def __init__(self, seed: int, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._random, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def size(self, low: int, high: int) -> int:
        return self._random.randint(low, high)

    def choice(self, options: Sequence[T]) -> T:
        return self._random.choice(options)

    def flag(self) -> bool:
        return self.choice((False, True))

    def floats(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        """They are exact in bfloat16, so that a user who has allowed TF32 gets the same results."""
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32) * scale
        return values.bfloat16().to(dtype or self.dtype)

    def integers(self, *shape: int, low: int, end: int) -> Tensor:
        return torch.randint(low, end, shape, generator=self._generator)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, generator=self._generator)

    def place(self, values: Tensor, *, dense: bool = False) -> Tensor:
        return values.clone(memory_format=torch.contiguous_format)

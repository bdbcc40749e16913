"""How far a kernel may be from its definition, and one run of a model from another."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_FLOAT32_ULPS = 4
_MODEL_ULPS = 8  # of a model's dtype, in the RMS error of its logits
_MODEL_TERMS = 2**20  # hidden size times layers, for a model whose sizes are not known


def summing_error(terms: int, size: float) -> float:
    """The error of a float32 sum that is taken in another order. It grows as the root of the length."""
    return _FLOAT32_ULPS * torch.finfo(torch.float32).eps * math.sqrt(terms) * size


def model_error(dtypes: Iterable[torch.dtype]) -> float:
    """The relative RMS error between two sound runs of a model, where there is no float32 run to judge by."""
    return max([summing_error(_MODEL_TERMS, 1), *(_MODEL_ULPS * torch.finfo(dtype).eps for dtype in dtypes)])


def same_values(a: Tensor, b: Tensor) -> bool:
    """As `torch.equal`, but NaN equals NaN."""
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def is_close(actual: Tensor, expected: Tensor, allowed: float) -> bool:
    """Whether the relative RMS error is within `allowed`. Integers, and values as large as a mask's, must be equal."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if torch.equal(actual, expected) or not expected.is_floating_point():
        return same_values(actual, expected)
    is_ordinary = expected.abs() < torch.finfo(expected.dtype).max / 2
    ours, theirs = (tensor.where(is_ordinary, 0).double() for tensor in (actual, expected))
    is_near = bool((ours - theirs).norm() <= allowed * theirs.norm())
    return is_near and same_values(actual.where(~is_ordinary, 0), expected.where(~is_ordinary, 0))


def allowance(expected: Tensor, terms: int | None, size: float = 1.0) -> tuple[float, float]:
    """The relative and the absolute error that `agrees` allows."""
    if terms is None or not expected.is_floating_point() or expected.numel() == 0:
        return 0, 0
    size = max(size, 1.0, float(expected.nan_to_num(0, 0, 0).abs().max()))
    return torch.finfo(expected.dtype).eps, summing_error(terms, size)


def agrees(actual: Tensor, expected: Tensor, terms: int | None, size: float = 1.0) -> Tensor:
    """Which elements agree. `terms` is the length of the longest sum, or None if the values must be equal.

    Both sides work in float32 and round once. So they may differ by one ulp of the result's dtype, plus the
    summing error, which is relative to the size of the terms. The largest of the values, `size` and 1 stands for that.
    """
    equal = (actual == expected) | (actual.isnan() & expected.isnan())
    relative, absolute = allowance(expected, terms, size)
    if relative == 0:
        return equal
    wanted = expected.double()
    return equal | (wanted.isfinite() & ((actual.double() - wanted).abs() <= relative * wanted.abs() + absolute))

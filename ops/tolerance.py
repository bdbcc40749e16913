"""How far a kernel may be from its definition."""

import math

import torch
from torch import Tensor

_FLOAT32_STEPS = 4


def agrees(actual: Tensor, expected: Tensor, terms: int | None) -> Tensor:
    """Which elements agree. `terms` is the length of the longest sum, or None if the values must be equal.

    Both sides work in float32 and round once. So they may differ by one step of the result's dtype, plus the
    float32 error of a sum taken in another order, which grows as the root of its length and is relative to
    the size of the terms. The largest value, or 1, stands for that size.
    """
    equal = (actual == expected) | (actual.isnan() & expected.isnan())
    if terms is None or not expected.is_floating_point() or expected.numel() == 0:
        return equal
    wanted = expected.double()
    size = max(1.0, float(wanted.nan_to_num(0, 0, 0).abs().max()))
    summing = _FLOAT32_STEPS * torch.finfo(torch.float32).eps * math.sqrt(terms) * size
    allowed = torch.finfo(expected.dtype).eps * wanted.abs() + summing
    return equal | (wanted.isfinite() & ((actual.double() - wanted).abs() <= allowed))

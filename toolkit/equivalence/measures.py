"""The measures of error that the comparisons share."""

import math

from torch import Tensor


def rms(values: Tensor) -> Tensor:
    return values.double().square().mean(-1).sqrt()


def nan_as_inf(errors: Tensor) -> Tensor:
    """Every error that is not finite becomes infinite, so that it exceeds any bound."""
    return errors.nan_to_num(nan=math.inf, posinf=math.inf, neginf=math.inf)


def centred(errors: Tensor) -> Tensor:
    """An error that all of a step's logits share changes no probability, and varies too much by chance to judge by."""
    return (errors - errors.mean(-1, keepdim=True)).nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf)

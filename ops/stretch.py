"""Rotary angles whose base grows with a request's length: dynamic NTK scaling."""

from typing import Any

import torch
from torch import Tensor

from .packing import check_query_starts, locate_tokens, query_starts_of
from .runtime.draw import Draw
from .runtime.registry import op

STRETCH_RULES = ("dynamic", "doubling")  # in the kernels' order


@op(
    shapes={
        "positions": "int64[tokens]",
        "query_starts": "int64[starts]",
        "prompt_lens": "int64[rows]",
        "inv_freq": "float[pairs]",
    }
)
def stretched_rope_angles(
    positions: Tensor,
    query_starts: Tensor,
    prompt_lens: Tensor,
    inv_freq: Tensor,
    rule: str,
    base: float,
    trained: int,
    factor: float,
    unit: int,
) -> Tensor:
    """As `rope_angles`, for a token whose length is L = max(its row's prompt length, position + 1, trained).

    Where alpha is 1 the frequencies are `inv_freq`; elsewhere they come from the base times alpha^(D / (D - 2)), for
    D = 2 * pairs. The rule gives alpha:

    - "dynamic", as transformers: factor * L / trained - (factor - 1).
    - "doubling", as TeleChat2: max(2^ceil(log2(L / (factor * trained)) + 1) - 1, 1). The cosine and sine are then
      multiplied by 1 + 0.1 ln(L / unit).
    """
    pairs = inv_freq.shape[0]
    row, _, _ = locate_tokens(query_starts, positions.shape[0])
    length = torch.maximum(prompt_lens[row], positions + 1).clamp(min=trained).double()[:, None]
    if rule == "dynamic":
        alpha = factor * (length / trained - 1) + 1
        scale = torch.ones_like(length)
    else:
        # The doublings are counted, since a logarithm could round across a whole number.
        limits = factor * trained * torch.arange(64, device=length.device).double().exp2() * (1 + 1e-12)
        doublings = (length > limits).sum(1, keepdim=True)
        alpha = 2 * doublings.double().exp2() - 1
        scale = 1 + 0.1 * (length / unit).log()
    exponent = torch.arange(pairs, device=length.device).double() / pairs
    stretched = (base * alpha ** (pairs / (pairs - 1))) ** -exponent
    angles = positions[:, None].float() * stretched.float().where(alpha > 1, inv_freq.float())
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale[..., None].float()


@stretched_rope_angles.check
def _check(positions: Tensor, starts: Tensor, prompt_lens: Tensor, inv_freq: Tensor, rule: str, *numbers: Any) -> None:
    if rule not in STRETCH_RULES:
        raise ValueError(f"rule must be one of {', '.join(STRETCH_RULES)}, but is {rule!r}")
    if len(inv_freq) < 2:
        raise ValueError(f"inv_freq must have at least two entries, but has {len(inv_freq)}")
    if not all(number > 0 for number in numbers):
        raise ValueError("base, trained, factor and unit must be positive")
    check_query_starts(starts, len(positions), rows=len(prompt_lens))


@stretched_rope_angles.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    query_lens, longest = draw.integers(draw.size(1, 4), low=0, end=4), draw.choice([40, 70_000])
    return {
        "positions": draw.integers(int(query_lens.sum()) + draw.size(0, 2), low=0, end=longest),
        "query_starts": draw.place(query_starts_of(query_lens)),
        "prompt_lens": draw.integers(len(query_lens), low=0, end=longest),
        "inv_freq": draw.floats(draw.size(2, 40)),
        "rule": draw.choice(STRETCH_RULES),
        "base": draw.choice([1e4, 5e5]),
        "trained": draw.choice([8, 12, 8192]),
        "factor": draw.choice([1.0, 0.5, 4.0]),
        "unit": draw.choice([8, 8192]),
    }

import torch
from torch import Tensor

from graphswitch.ops.stretch import STRETCH_RULES

from .launch import launch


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
    out = inv_freq.new_empty(len(positions), 2, len(inv_freq), dtype=torch.float32)
    numbers = STRETCH_RULES.index(rule), float(base), int(trained), float(factor), int(unit)
    launch(
        "stretch", "stretched_angles", (len(out),), 64, out, positions, query_starts, prompt_lens, inv_freq, *numbers
    )
    return out

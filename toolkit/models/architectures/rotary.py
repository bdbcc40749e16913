"""What a rotary module of transformers' works out only as it runs."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.internals import ROPE_INIT_FUNCTIONS
from graphswitch.models.unsupported import Unsupported


def axes_of(rotary: Any) -> tuple[int, ...]:
    """For multimodal RoPE: which of a token's three coordinates each pair turns by."""
    if not hasattr(rotary, "mrope_section"):
        return ()
    pairs = len(rotary.inv_freq)
    probe = torch.arange(3, device="cpu").view(3, 1, 1, 1).repeat(1, 1, 1, pairs)  # each angle is its axis's number
    try:
        axes = rotary.recomposition_frequencies(probe)
    except (AttributeError, RuntimeError):
        raise Unsupported("its multimodal RoPE is not understood") from None
    return tuple(axes.flatten()[:pairs].tolist())


def long_frequencies(rotary: Any, prefix: str, trained: int) -> Tensor:
    """LongRoPE's frequencies past the trained length, rounded as the module's buffer rounds them."""
    values, buffer = getattr(rotary, prefix + "long_inv_freq", None), getattr(rotary, prefix + "inv_freq")
    if values is None:
        options: dict[str, Any] = {"seq_len": trained + 1, "layer_type": prefix.removesuffix("_") or None}
        values, _ = ROPE_INIT_FUNCTIONS["longrope"](rotary.config, torch.device("cpu"), **options)
    return _constant(tuple(values.tolist()), buffer.dtype, buffer.device)


@lru_cache(64)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Cached, because captures and the prefix cache know a tensor by its address."""
    with outside_inference_mode():
        return torch.tensor(values, dtype=dtype, device=device)

"""The kernels of `paged_attention`, with their options."""

from typing import Any

from torch import Tensor

from . import attention


def extended_attention(*values: Any) -> Tensor:
    cap, *tensors = values[8:]
    sinks, ahead, scales = (None if tensor is None else tensor.contiguous() for tensor in tensors)
    q, keys, held, tables, starts, seq_lens, scale, window = values[:8]
    return attention.paged_attention(q, keys, held, tables, starts, seq_lens, scale, window, scales, cap, sinks, ahead)


def variant(*values: Any) -> tuple[bool, ...]:
    return attention.variant(*values[:8])

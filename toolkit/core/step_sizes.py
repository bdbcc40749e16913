"""How large steps are on each kind of device, and which sizes they are padded to."""

from typing import NamedTuple

import torch

from graphswitch.graphs.cuda import CudaRecording
from graphswitch.graphs.runner import BACK_ENDS
from graphswitch.ops.runtime.integers import next_power_of_2, round_up

_LARGE_GPU = 36 * 2**30  # bytes


class StepSizes(NamedTuple):
    """Every size is a power of two.

    Attributes:
        prefill_tokens: the most prompt tokens in a step, by default.
        min_rows: that a batch has room for, so that it need not move as requests join.
        shortest_history, growth: a batch's history is the first, times the second as often as needed.
        token_step: the least difference between padded counts of tokens, or 0 if steps with prompts are not padded.
    """

    prefill_tokens: int = 512
    min_rows: int = 64
    shortest_history: int = 128
    growth: int = 2
    token_step: int = 0

    def history(self, tokens: int) -> int:
        """It has a place for at least the next token."""
        length = self.shortest_history
        while length <= tokens:
            length *= self.growth
        return length

    def padded_tokens(self, tokens: int, rows: int) -> int:
        """For a step with prompt tokens. It is over `rows`, as only a decode step has a token for each row.

        Four sizes lie between each two powers of two, and each has room for one more token in every row.
        """
        tokens = max(tokens - rows, 1)
        step = max(self.token_step, next_power_of_2(tokens) // 8)
        return round_up(tokens, step) + rows


ON_CPU = StepSizes()
ON_CUDA = StepSizes(8192, shortest_history=16_384, growth=8, token_step=64)
"""A long history costs a GPU nothing, and each length has captures of its own."""


def is_async_device(device: torch.device) -> bool:
    """Whether the host only queues work for it, and must wait to read the results."""
    return BACK_ENDS.get(device.type) is CudaRecording


def step_sizes(device: torch.device) -> StepSizes:
    if not is_async_device(device):
        return ON_CPU
    is_small = torch.cuda.get_device_properties(device).total_memory < _LARGE_GPU
    return ON_CUDA._replace(prefill_tokens=min(ON_CUDA.prefill_tokens, 2048)) if is_small else ON_CUDA

"""Up to which sizes our ops are faster than torch's own.

They go by the device, the instruction set and the dtype, and never by timing, so a call gives the same bits each time.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from graphswitch.eager.cpu import has_only_our_kernels, select_instruction_set
from graphswitch.ops.runtime.scope import Scope

_ANY = 2**62


class Sizes(NamedTuple):
    """The most that our ops take."""

    tokens: int  # of a linear layer, or of an expert on average
    queries: int  # of attention, in each row
    takes_bmm_and_conv: bool
    few_tokens: int = _ANY  # more go to `bulk_linear`. No bucket of padded rows has rows on both sides of it.
    transposed_tokens: int = _ANY  # for a matrix that is stored [inputs, outputs]

    def tokens_for(self, matrix: Tensor) -> int:
        return self.tokens if matrix.stride(-1) == 1 else min(self.tokens, self.transposed_tokens)


_ALL = Sizes(tokens=_ANY, queries=_ANY, takes_bmm_and_conv=True)
_NOTHING = Sizes(tokens=0, queries=0, takes_bmm_and_conv=False)
_FLOAT32 = Sizes(tokens=96, queries=_ANY, takes_bmm_and_conv=False)
_WITH_BULK = Sizes(tokens=_ANY, queries=_ANY, takes_bmm_and_conv=False, few_tokens=28)
# Where torch has matmuls for the dtype that we lack or do not beat, we win only while memory is the limit.
_UP_TO_32 = Sizes(tokens=32, queries=8, takes_bmm_and_conv=False)
_UP_TO_8 = Sizes(tokens=8, queries=8, takes_bmm_and_conv=False)
# With AVX-512 and bf16 but no AMX, as on Zen 4 and Zen 5. We multiply bf16 pairs only along a matrix's inputs.
_WITH_PAIRS = {
    torch.float32: Sizes(tokens=_ANY, queries=_ANY, takes_bmm_and_conv=False),
    torch.bfloat16: Sizes(tokens=_ANY, queries=_ANY, takes_bmm_and_conv=False, transposed_tokens=32),
}
_AVX512_FLAGS = {torch.bfloat16: ("avx512_bf16",), torch.float16: ("avx512_fp16",)}
_AMX_OR_ARM_FLAGS = {torch.bfloat16: ("amx_bf16", "bf16"), torch.float16: ("amx_fp16", "fp16_arith")}


class Limits(NamedTuple):
    on_cpu: dict[torch.dtype, Sizes]
    on_cuda: Sizes
    experts_on_cuda: int

    def of(self, x: Tensor) -> Sizes:
        return self.on_cpu[x.dtype] if x.is_cpu else self.on_cuda

    def for_experts(self, matrices: Tensor) -> int:
        return self.on_cpu[matrices.dtype].tokens_for(matrices) if matrices.is_cpu else self.experts_on_cuda


INVARIANT = Limits(on_cpu=dict.fromkeys((torch.float32, *_AVX512_FLAGS), _ALL), on_cuda=_ALL, experts_on_cuda=_ANY)
"""Our ops take every call, each in one way."""


def limits_in(scope: Scope) -> Limits:
    """`reference` and a user's own kernels are not there for speed, so they take every call."""
    return _limits(select_instruction_set() if scope.is_fast and has_only_our_kernels() else None)


@cache
def _limits(isa: str | None) -> Limits:
    if isa is None:
        return INVARIANT
    has = torch.cpu.get_capabilities().get
    on_cpu = {torch.float32: {"portable": _UP_TO_8, "neon_dot": _UP_TO_8, "avx2": _WITH_BULK}.get(isa, _FLOAT32)}
    for dtype in _AVX512_FLAGS:
        if isa == "portable" or any(map(has, _AMX_OR_ARM_FLAGS[dtype])):
            on_cpu[dtype] = _UP_TO_8
        elif any(map(has, _AVX512_FLAGS[dtype])):
            on_cpu[dtype] = _UP_TO_32
        else:
            on_cpu[dtype] = _ALL
    if isa == "avx512_bf16" and not has("amx_bf16"):
        on_cpu |= _WITH_PAIRS
    return Limits(on_cpu, on_cuda=_NOTHING, experts_on_cuda=8)  # torch's experts may read their sizes on the host

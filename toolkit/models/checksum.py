"""Checksums of weights, since `weight.data += x` leaves no other trace. A model's take about one decode step."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from graphswitch.eager import cpu
from graphswitch.graphs.identity import placement
from graphswitch.ops.runtime.trees import tensors_in


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """One for each tensor. They must be on one device."""
    if not tensors or tensors[0].is_cpu:
        return cpu.checksums(list(tensors))
    from graphswitch.eager.triton import checksum  # only a GPU's users have Triton

    return checksum.checksums(tensors)


def matrix_checksums(weights: object) -> dict[Hashable, int]:
    """Of every matrix and stack in a tree of weights, by its placement."""
    matrices = {placement(tensor): tensor for tensor in tensors_in(weights) if tensor.ndim > 1}
    return dict(zip(matrices, checksums(list(matrices.values())), strict=True))

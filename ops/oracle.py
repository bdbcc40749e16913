"""Judges what a kernel did against its op's definition. The property tests and a GPU's first use share it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .registry import Arguments, Op, tensors_in
from .tolerance import agrees


def results_of(op: Op[..., Any], output: Any, arguments: Arguments) -> dict[str, Tensor]:
    """All that a call gave or changed, by name."""
    named = {"output": output} | {name: arguments[name] for name in op.mutates}
    return {f"{name} {i}": tensor for name, value in named.items() for i, tensor in enumerate(tensors_in(value))}


def disagreement(op: Op[..., Any], arguments: Arguments, results: dict[str, Tensor]) -> str | None:
    """How results differ from the definition's, if they do. All are on the CPU, and the arguments are untouched."""
    dims = op.validate(list(arguments.values()))
    oracles = [_run_definition(op, case) for case in (arguments, *op.near_ties(arguments))]
    if results.keys() != oracles[0].keys():
        return f"it gave {list(results)}, not {list(oracles[0])}"
    terms = None if op.exact else dims.get(op.sums_over or "", 1)
    for name, actual in results.items():
        expected = oracles[0][name]
        if type_of(actual) != type_of(expected):
            return f"{name} is {type_of(actual)}, not {type_of(expected)}"
        wrong = ~torch.stack([agrees(actual, oracle[name], terms) for oracle in oracles]).any(0)
        if wrong.any():
            index = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{name} differs from the definition in {int(wrong.sum())} of {wrong.numel()} places; "
                f"at {list(index)} it is {actual[index].item()}, not {expected[index].item()}"
            )
    return None


def type_of(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _run_definition(op: Op[..., Any], arguments: Arguments) -> dict[str, Tensor]:
    copies = tree_map_only(Tensor, lambda tensor: tensor.clone(memory_format=torch.contiguous_format), arguments)
    return results_of(op, op.definition(*copies.values()), copies)

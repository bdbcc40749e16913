"""Judges what a kernel did against its op's definition. The property tests and a GPU's first use share it."""

from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from .registry import Arguments, Op
from .tolerance import agrees, allowance
from .torch_internals import tree_map_only
from .trees import tensors_in

_NOISE = 2**-16
_NOISE_TRIALS = 8  # where two large terms decide a result, the signs of one trial's noise often cancel


def results_of(op: Op[..., Any], output: Any, arguments: Arguments) -> dict[str, Tensor]:
    """All that a call gave or changed, by name."""
    named = {"output": output} | {name: arguments[name] for name in op.mutates}
    results = {}
    for name, value in named.items():
        for index, tensor in enumerate(tensors_in(value)):
            results[f"{name} {index}"] = tensor
    return results


def disagreement(
    op: Op[..., Any], arguments: Arguments, results: dict[str, Tensor], *, as_met: bool = False
) -> str | None:
    """How results differ from the definition's, if they do. All are on the CPU, and the arguments are untouched.

    Args:
        as_met: the arguments are a real model's, not drawn, and only some of the results may be given.
    """
    terms, expected = _terms(op, arguments), _run_definition(op, arguments)
    has_right_names = results.keys() <= expected.keys() if as_met else results.keys() == expected.keys()
    if not has_right_names:
        return f"it gave {list(results)}, not {list(expected)}"
    before = results_of(op, None, arguments)
    for name, actual in results.items():
        if type_of(actual) != type_of(expected[name]):
            return f"{name} is {type_of(actual)}, not {type_of(expected[name])}"
        if torch.equal(actual, expected[name]):
            continue
        judged: Tensor | EllipsisType = ...
        if name in before:  # of a cache, only what was written counts: the rest may hold anything
            judged = _differs(actual, before[name]) | _differs(expected[name], before[name])
        wrong = ~agrees(actual[judged], expected[name][judged], terms, op.term_size(arguments))
        if wrong.any():
            for case in op.near_ties(arguments):
                wrong &= ~agrees(actual[judged], _run_definition(op, case)[name][judged], terms)
        if as_met and terms is not None and wrong.any():
            wrong &= ~agrees(actual[judged], expected[name][judged], terms, _size_of_terms(op, arguments, name))
        if wrong.any():
            places = torch.zeros_like(actual, dtype=torch.bool)
            places[judged] = wrong
            index = tuple(places.nonzero()[0].tolist())
            return (
                f"{name} differs from the definition in {int(wrong.sum())} of {actual.numel()} places; "
                f"at {list(index)} it is {actual[index].item()}, not {expected[name][index].item()}"
            )
    return None


def tolerances(op: Op[..., Any], arguments: Arguments) -> tuple[dict[str, Tensor], dict[str, tuple[float, float]]]:
    """The definition's results for a real model's arguments, and the relative and absolute error allowed in each."""
    terms, expected, before = _terms(op, arguments), _run_definition(op, arguments), results_of(op, None, arguments)
    allowed = {}
    for name, tensor in expected.items():
        written = tensor[_differs(tensor, before[name])] if name in before else tensor
        allowed[name] = allowance(written, terms, _size_of_terms(op, arguments, name))
    return expected, allowed


def type_of(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _terms(op: Op[..., Any], arguments: Arguments) -> int | None:
    """The length of the call's longest sum, or None if its results must be exact."""
    dims = op.validate(list(arguments.values()))
    if op.exact:
        return None
    if op.terms is not None:
        return op.terms(arguments)
    return dims.get(op.sums_over or "", 1)


def _run_definition(op: Op[..., Any], arguments: Arguments) -> dict[str, Tensor]:
    copies = arguments | {name: tree_map_only(Tensor, Tensor.clone, arguments[name]) for name in op.mutates}
    return results_of(op, op.definition(*copies.values()), copies)


def _differs(a: Tensor, b: Tensor) -> Tensor:
    """Bit for bit, so that NaN equals itself."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return a.view(bits) != b.view(bits)


def _size_of_terms(op: Op[..., Any], arguments: Arguments, name: str) -> float:
    """In a real model, large terms cancel and large scores pass through exp, so the result understates them.

    Their size is measured instead: how far the result moves for each unit of relative noise in the arguments.
    """
    generator = torch.Generator().manual_seed(0)

    def run(noise: float) -> Tensor:
        def perturbed(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            signs = torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2 - 1
            return tensor.float() * (1 + signs * noise)

        return _run_definition(op, tree_map_only(Tensor, perturbed, arguments))[name]

    if op.exact:
        return 1.0
    unperturbed = run(0).double()
    if unperturbed.numel() == 0:
        return 1.0
    changes = torch.stack([run(_NOISE) - unperturbed for _ in range(_NOISE_TRIALS)])
    before = results_of(op, None, arguments)
    if name in before:  # where the op wrote nothing, the change is only the noise itself
        changes = changes.where(_differs(_run_definition(op, arguments)[name], before[name]), 0)
    return max(float(changes.nan_to_num(0, 0, 0).abs().max()) / _NOISE, op.term_size(arguments))

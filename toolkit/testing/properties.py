"""The properties that every kernel must have."""

from collections.abc import Callable
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st
from torch import Tensor
from torch.utils._pytree import tree_map_only

from graphswitch.eager.cpu import forced_threads
from graphswitch.ops.oracle import disagreement, results_of, type_of
from graphswitch.ops.registry import REGISTRY, Arguments, Kernel, Op, tensors_in
from graphswitch.switch.scopes import mode

from .drawing import HypothesisDraw
from .layouts import Guarded, GuardedAllocations, aligned_copy, guarded_copy, same_bits

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def kernel_cases() -> list[tuple[Op[..., Any], str]]:
    """Each registered op with the name of each of its kernels that can run here, to parametrise a test with."""
    return [(op, kernel.name) for op in REGISTRY.values() for kernel in op.kernels if _can_run(kernel)]


def check_op(op: Op[..., Any], kernel: str | None = None, *, examples: int = 100, seed: int = 0) -> None:
    """Test an op's kernels against its definition. Raises AssertionError, with a shrunk case, if one fails.

    Over drawn shapes, dtypes, strides and alignments, a kernel must match the definition, change only the
    arguments that the op mutates, write nothing outside its tensors, and give the same bits on more threads.

    Args:
        kernel: the name of one kernel; by default, all of them, leaving out CUDA's where there is no GPU.
        examples: how many cases to draw for each.
        seed: the same seed draws the same cases.
    """
    kernels = [k for k in op.kernels if _can_run(k) and kernel in (None, k.name)]
    if not kernels:
        names = ", ".join(k.name for k in op.kernels) or "none"
        raise ValueError(
            f"{op.name} has no kernel{f' named {kernel!r}' if kernel else ''} that can run here; it has {names}"
        )
    if op.describe_inputs is None:
        raise ValueError(f"{op.name} has no input description; add one with @{op.name}.inputs")
    for each in kernels:
        _check_kernel(op, op.describe_inputs, each, examples, seed)


def _can_run(kernel: Kernel) -> bool:
    return kernel.device == "cpu" or (kernel.device == "cuda" and torch.cuda.is_available())


def _check_kernel(
    op: Op[..., Any],
    describe: Callable[[HypothesisDraw], Arguments],
    kernel: Kernel,
    examples: int,
    seed: int,
) -> None:
    accepted = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def matches_definition(data: st.DataObject) -> None:
        draw = HypothesisDraw(data, _DTYPES)
        arguments = dict(zip(op.signature.parameters, op.positional((), describe(draw)), strict=True))
        for name in op.mutates:  # a broadcast tensor cannot be written
            arguments[name] = tree_map_only(Tensor, lambda t: t.contiguous() if 0 in t.stride() else t, arguments[name])
        # Only the C++ kernels take an element at any address; a GPU needs it on a multiple of its size.
        shifts = (0, 1, 8, 19) if kernel.program else (0, 8) if kernel.native else (0,)
        shift, threads = draw.choice(shifts), draw.choice((2, 3, 5))
        hypothesis.note(f"{op.name}({_describe(arguments)}), {shift} bytes off alignment, {threads} threads")
        accepted.append(_check_case(op, kernel, arguments, shift, threads))

    with mode("stock"), torch.no_grad():
        matches_definition()
    _require(any(accepted), f"kernel {kernel.name} of {op.name} accepted none of the drawn inputs")


def _check_case(op: Op[..., Any], kernel: Kernel, arguments: Arguments, shift: int, threads: int) -> bool:
    """Returns whether the kernel accepted the arguments."""
    label = f"kernel {kernel.name} of {op.name}"
    op.validate(list(arguments.values()))
    results = _run_guarded(op, kernel, arguments, shift, 1, label)
    if results is None:
        return False
    difference = disagreement(op, arguments, results)
    _require(difference is None, f"{label}: {difference}")
    again = _run_guarded(op, kernel, arguments, 0 if kernel.program else shift, threads, label) or {}
    for name, actual in results.items():
        _require(
            name in again and same_bits(actual, again[name]),
            f"{label}: {name} changed with threads or alignment",
        )
    return True


def _run_guarded(
    op: Op[..., Any], kernel: Kernel, arguments: Arguments, shift: int, threads: int, label: str
) -> dict[str, Tensor] | None:
    guarded: list[Guarded] = []

    def guard(tensor: Tensor) -> Tensor:
        guarded.append(guarded_copy(tensor, shift, kernel.device))
        return guarded[-1].tensor

    copies = tree_map_only(Tensor, guard, arguments)
    with forced_threads(threads), GuardedAllocations(kernel.device) as allocations:
        output = kernel.run(*copies.values())
    if output is NotImplemented:
        _require(not kernel.native, f"{label} declined valid arguments ({kernel.explain(tuple(copies.values()))})")
        return None
    _require(all(g.guards_intact() for g in guarded + allocations.made), f"{label} wrote outside a tensor")
    for name in arguments.keys() - op.mutates:
        pairs = zip(tensors_in(arguments[name]), tensors_in(copies[name]), strict=True)
        _require(all(same_bits(*pair) for pair in pairs), f"{label} changed its input {name}")
    return {name: aligned_copy(tensor) for name, tensor in results_of(op, output, copies).items()}


def _describe(arguments: Arguments) -> str:
    shown = tree_map_only(Tensor, lambda t: f"{type_of(t)} strides {t.stride()}", arguments)
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)

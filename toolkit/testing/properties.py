"""The properties that every kernel must have."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st
from torch import Tensor

from graphswitch.eager.cpu import forced_threads
from graphswitch.ops import bulk_linear, linear
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.oracle import disagreement, results_of, type_of
from graphswitch.ops.runtime.registry import REGISTRY, Arguments, Kernel, Op
from graphswitch.ops.runtime.scope import is_invariant
from graphswitch.ops.runtime.torch_internals import tree_map_only
from graphswitch.ops.runtime.trees import tensors_in
from graphswitch.switch.scopes import mode

from .drawing import arguments as arguments_of
from .layouts import Guarded, GuardedAllocations, aligned_copy, guarded_copy, same_bits
from .paths import check_as_operator, check_compiled, check_replayed


def kernel_cases() -> list[tuple[Op[..., Any], str]]:
    """Each registered op with the name of each of its kernels that can run here, to parametrise a test with."""
    return [(op, kernel.name) for op in REGISTRY.values() for kernel in op.kernels if _can_run(kernel)]


def check_op(
    op: Op[..., Any], kernel: str | None = None, *, examples: int = 100, seed: int = 0, compiled: bool = True
) -> None:
    """Test an op against its definition. Raises AssertionError, with a shrunk case, if it fails.

    Over drawn shapes, dtypes, strides and alignments, each kernel must match the definition, change only the
    arguments that the op mutates, write nothing outside its tensors, give the same bits on more threads, and be
    batch-invariant if the op says so. It must also be right when replayed, and pass `torch.library.opcheck`.

    Args:
        kernel: the name of one kernel; by default, all of them, leaving out CUDA's where there is no GPU.
        examples: how many cases to draw for each. The slower properties take a share of that.
        seed: the same seed draws the same cases.
        compiled: also test the op as `graph` compiles it, which takes some seconds.
    """
    if not isinstance(op, Op):
        raise TypeError(f"check_op takes an op made with @gs.op, not {op!r}")
    if type(examples) is not int or examples < 1:
        raise ValueError(f"examples must be a positive integer, but is {examples!r}")
    kernels = [k for k in op.kernels if _can_run(k) and kernel in (None, k.name)]
    if not kernels and (kernel is not None or not compiled):
        names = ", ".join(k.name for k in op.kernels) or "none"
        named = f" named {kernel!r}" if kernel else ""
        raise ValueError(f"{op.name} has no kernel{named} that can run here; it has {names}")
    for_all = partial(_for_all, op, arguments_of(op), seed=seed)
    with mode("stock"), torch.no_grad():
        for each in kernels:
            _check_kernel(op, each, examples, seed)
            label = _label(op, each)
            for_all(f"{label}, replayed", partial(check_replayed, op, each), examples=ceil_div(examples, 10))
            for_all(f"{label}, opcheck", partial(check_as_operator, op, each, traced=compiled), examples=2)
        if compiled:
            for device in sorted({each.device for each in kernels} or {"cpu"}):
                for_all(f"{op.name}, compiled", partial(check_compiled, op, device), examples=3)


def _can_run(kernel: Kernel) -> bool:
    return kernel.device == "cpu" or (kernel.device == "cuda" and torch.cuda.is_available())


def _settings(examples: int, seed: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    phases = hypothesis.Phase.generate, hypothesis.Phase.shrink
    checks = list(hypothesis.HealthCheck)
    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=phases,
        suppress_health_check=checks,
        report_multiple_bugs=False,
    )
    return lambda test: hypothesis.seed(seed)(settings(test))


def _for_all(
    op: Op[..., Any],
    strategy: st.SearchStrategy[Arguments],
    label: str,
    problem_with: Callable[[Arguments], str | None],
    *,
    examples: int,
    seed: int,
) -> None:
    """Fail with a shrunk case for which `problem_with` finds one. Cases whose first tensor is empty are left out."""

    @_settings(examples, seed)
    @hypothesis.given(st.data())
    def holds(data: st.DataObject) -> None:
        case = data.draw(strategy)
        hypothesis.assume(all(tensor.numel() for tensor in islice(tensors_in(list(case.values())), 1)))
        hypothesis.note(f"{op.name}({_describe(case)})")
        problem = problem_with(case)
        _require(problem is None, f"{label}: {problem}")

    holds()


def _shifts(kernel: Kernel) -> tuple[int, ...]:
    """The numbers of bytes by which a kernel's tensors may be off alignment."""
    if kernel.program:  # only the C++ kernels take an element at any address
        return 0, 1, 8, 19
    if kernel.native:  # a GPU needs an element on a multiple of its size
        return 0, 8
    return (0,)


def _check_kernel(op: Op[..., Any], kernel: Kernel, examples: int, seed: int) -> None:
    accepted = []

    @_settings(examples, seed)
    @hypothesis.given(st.data())
    def matches_definition(data: st.DataObject) -> None:
        case = data.draw(arguments_of(op))
        shift, threads = data.draw(st.tuples(st.sampled_from(_shifts(kernel)), st.sampled_from((2, 3, 5))))
        hypothesis.note(f"{op.name}({_describe(case)}), {shift} bytes off alignment, {threads} threads")
        accepted.append(_check_case(op, kernel, case, shift, threads))

    matches_definition()
    _require(any(accepted), f"{_label(op, kernel)} accepted none of the drawn inputs")


def _check_case(op: Op[..., Any], kernel: Kernel, arguments: Arguments, shift: int, threads: int) -> bool:
    """Returns whether the kernel accepted the arguments."""
    label = _label(op, kernel)
    op.validate(list(arguments.values()))
    results = _run_guarded(op, kernel, arguments, shift=shift)
    if results is None:
        return False
    difference = disagreement(op, arguments, results)
    _require(difference is None, f"{label}: {difference}")
    again = _run_guarded(op, kernel, arguments, shift=0 if kernel.program else shift, threads=threads) or {}
    for name, actual in results.items():
        is_same = name in again and same_bits(actual, again[name])
        _require(is_same, f"{label}: {name} changed with threads or alignment")
    # cuBLAS chooses its kernel by the row count.
    is_matmul = op is bulk_linear or linear in (op, *op.fuses)
    is_cublas = is_matmul and kernel.native and not kernel.program and not is_invariant()
    if op.invariant_over is not None and not is_cublas:
        _check_invariance(op, kernel, arguments, results)
    return True


def _check_invariance(op: Op[..., Any], kernel: Kernel, arguments: Arguments, whole: dict[str, Tensor]) -> None:
    """The batch's last entry alone, and its second half, must give the bits that they had in the whole batch."""
    batch_dims = {
        name: declared.axis_of(str(op.invariant_over), arguments[name])
        for name, declared in op.types.items()
        if op.invariant_over in declared.dims
        and arguments[name] is not None
        and arguments[name].ndim >= len(declared.dims)
    }
    size = next((arguments[name].shape[dim] for name, dim in batch_dims.items()), 0)
    if size < 2:
        return
    for start in {size - 1, size // 2}:
        part = {name: arguments[name].narrow(dim, start, size - start) for name, dim in batch_dims.items()}
        for name, alone in (_run_guarded(op, kernel, arguments | part) or {}).items():
            source = name.rpartition(" ")[0]  # "output", or the name of a mutated argument
            if source == "output" or source in batch_dims:
                dim = batch_dims.get(source, 0)  # an output has the batch first
                is_same = same_bits(alone, whole[name].narrow(dim, start, size - start))
                _require(is_same, f"{_label(op, kernel)}: {name} changed with the other {op.invariant_over}")


def _run_guarded(
    op: Op[..., Any], kernel: Kernel, arguments: Arguments, shift: int = 0, threads: int = 1
) -> dict[str, Tensor] | None:
    """Run the kernel on copies between guard bytes. Returns its results, or None if it declined."""
    label = _label(op, kernel)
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


def _label(op: Op[..., Any], kernel: Kernel) -> str:
    return f"kernel {kernel.name} of {op.name}"


def _describe(arguments: Arguments) -> str:
    shown = tree_map_only(Tensor, lambda t: f"{type_of(t)} strides {t.stride()}", arguments)
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)

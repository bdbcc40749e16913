"""The properties of an op on the paths beyond a direct call: replayed, compiled, and as an operator of torch's."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphswitch.graphs.capture import capture
from graphswitch.ops.runtime.oracle import disagreement, results_of
from graphswitch.ops.runtime.registry import Arguments, Kernel, Op
from graphswitch.ops.runtime.scope import FallbackError
from graphswitch.ops.runtime.torch_internals import scoped_library, tree_map_only
from graphswitch.ops.runtime.trees import tensors_in
from graphswitch.switch.scopes import mode

from .layouts import guarded_copy, same_bits

_CALLS = 4  # two record, and two replay
_numbers = count()


def check_replayed(op: Op[..., Any], kernel: Kernel, arguments: Arguments) -> str | None:
    """Each call has new floats, so a result that was frozen is seen."""
    alone = op.with_only(kernel)
    captured = capture(lambda *values: alone(*values))
    for call in range(_CALLS):
        case = _rolled(arguments, call)
        try:
            replayed = _run(op, captured, case, "replay", kernel.device)
            direct = _run(op, alone, case, "eager", kernel.device)
        except FallbackError as error:
            return None if "no kernel accepts" in str(error) else str(error)
        if difference := disagreement(op, case, replayed):
            return f"in call {call + 1}, {difference}"
        if not all(same_bits(replayed[name], direct[name]) for name in replayed):
            return f"call {call + 1} does not give the bits of a direct call"
    return None


def check_compiled(op: Op[..., Any], device: str, arguments: Arguments) -> str | None:
    """A light op's definition is generated. A heavy one's kernel is called from compiled code."""
    function = op if op.opaque is None else capture(lambda *values: op(*values))
    try:
        results = _run(op, function, arguments, "graph", device)
    except FallbackError as error:
        return f"{error}; if that is as it should be, pass compiled=False"
    return disagreement(op, arguments, results)


def check_as_operator(op: Op[..., Any], kernel: Kernel, arguments: Arguments, traced: bool) -> str | None:
    """`torch.library.opcheck`: that the schema is true, and that tracing sees the shapes which the kernel makes."""
    values = tree_map_only(Tensor, lambda t: _finite(t).to(kernel.device), list(arguments.values()))
    if kernel.run(*tree_map_only(Tensor, Tensor.clone, values)) is NotImplemented:
        return None
    tests = ["test_schema"]
    if traced:
        tests += ["test_faketensor", "test_aot_dispatch_dynamic"]
    with mode("eager"), scoped_library("graphswitch_check", "FRAGMENT") as library:
        if op.opaque is not None and kernel is op.kernels[0]:
            with _Spy() as spy:
                op.opaque(*tree_map_only(Tensor, Tensor.clone, values))
            operator, args = spy.call
        else:
            operator, args = _as_operator(library, op, kernel, values), tuple(tensors_in(values))
        outcomes = torch.library.opcheck(operator, args, test_utils=tests, raise_exception=False)
    return next((f"{test}: {outcome}" for test, outcome in outcomes.items() if outcome != "SUCCESS"), None)


def _as_operator(library: torch.library.Library, op: Op[..., Any], kernel: Kernel, values: list[Any]) -> Any:
    """A torch operator that takes the op's tensors alone. It runs the kernel, and traces as the definition."""

    def over_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*tensors: Tensor) -> Any:
            given = iter(tensors)
            result = function(*tree_map_only(Tensor, lambda _: next(given), values))
            outputs = tuple(tensor.contiguous() for tensor in tensors_in(result))
            return outputs[0] if len(outputs) == 1 else outputs or None

        return call

    name = f"op{next(_numbers)}"
    mutated = set(map(id, op.mutated(values)))
    kinds = [f"Tensor(a{i}!)" if id(tensor) in mutated else "Tensor" for i, tensor in enumerate(tensors_in(values))]
    outputs = tensors_in(op.definition(*tree_map_only(Tensor, Tensor.clone, values)))
    parameters = ", ".join(f"{kind} t{i}" for i, kind in enumerate(kinds))
    library.define(f"{name}({parameters}) -> ({', '.join('Tensor' for _ in outputs)})")
    library.impl(name, over_tensors(kernel.run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", over_tensors(op.definition), lib=library)
    return getattr(getattr(torch.ops, library.ns), name).default


class _Spy(TorchFunctionMode):
    """Notes which of our torch operators is called, and with what."""

    call: tuple[Any, tuple[Any, ...]]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "graphswitch":
            self.call = func, tree_map_only(Tensor, Tensor.clone, args)
        return func(*args, **(kwargs or {}))


def _run(
    op: Op[..., Any], function: Callable[..., Any], arguments: Arguments, mode_name: str, device: str
) -> dict[str, Tensor]:
    copies = tree_map_only(Tensor, lambda tensor: guarded_copy(tensor, 0, device).tensor, arguments)
    with mode(mode_name, strict=True):
        output = function(*copies.values())
    return {key: tensor.cpu() for key, tensor in results_of(op, output, copies).items()}


def _rolled(arguments: Arguments, by: int) -> Arguments:
    """With the first floating tensor's elements rotated. Their range, on which validity may rest, stays."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            return arguments | {name: value.roll(by)}
    return arguments


def _finite(tensor: Tensor) -> Tensor:
    """opcheck takes NaN to differ from itself."""
    if tensor.is_floating_point():
        tensor = tensor.nan_to_num(nan=0, posinf=1, neginf=-1)
    return tensor.clone(memory_format=torch.contiguous_format)

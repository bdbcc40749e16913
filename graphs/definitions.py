"""In `graph`, an op that the user's code calls directly runs its compiled definition."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from graphswitch.eager.cpu import capped_threads
from graphswitch.ops.runtime.registry import Op, Values
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.torch_internals import incompatibility

from .compiler import CannotCompile, Compiled, Variants, specialised
from .identity import aliases


class _CompiledDefinitions:
    reaches_inner_scopes = False

    def __call__(self, op: Op[..., Any], scope: Scope, values: Values) -> Any:
        if op.opaque is not None:
            return op.run_kernel(scope, values)
        if scope.audit is not None:
            return scope.audit.op_call(op, scope, values, partial(self, op, values=values))
        if why := incompatibility():
            scope.fall_back(f"the op {op.name} cannot be compiled, because {why}; it runs as in eager")
            return op.run_kernel(scope, values)
        op.validate(values)
        with torch.no_grad():
            arguments = list(_normalised(op, values))
            if op.is_built_in:
                compiled = specialised(op.traced_definition, op.name, arguments, partial(_token_dims, op))
            else:
                compiled = _variants(op).suiting(arguments)
            result = run_or_fall_back(compiled, scope, f"the op {op.name}", arguments, {}, lambda: op(*values))
        return result


COMPILED_DEFINITIONS = _CompiledDefinitions()


def run_or_fall_back(
    compiled: Compiled, scope: Scope, what: str, args: Any, kwargs: dict[str, Any], directly: Callable[[], Any]
) -> Any:
    """Run the compiled function or, if it cannot be compiled, call `directly` and report the fallback."""
    try:
        with capped_threads():
            return compiled(*args, **kwargs)
    except CannotCompile as error:
        problem = str(error)
    try:
        with scope.inner("replay"):
            result = directly()
    except Exception:
        compiled.problem = None  # the arguments were at fault, and this is the error that says how
        raise
    scope.fall_back(f"{what} cannot be compiled, because {problem}; it runs as in replay")
    return result


def _normalised(op: Op[..., Any], values: Values) -> Iterator[Any]:
    """Inputs are made contiguous, and copied if they alias an output, so that one compile serves all layouts."""
    mutated = op.mutated(values)
    for name, value in zip(op.signature.parameters, values, strict=True):
        if not isinstance(value, Tensor):
            yield value
        elif name in op.mutates:
            yield _with_standard_strides(value)
        else:
            unaliased = value.clone() if aliases(value, mutated) else value
            yield _with_standard_strides(unaliased.contiguous())


def _with_standard_strides(tensor: Tensor) -> Tensor:
    """A dim of size one may have any stride, which would be compiled in."""
    return tensor.detach().view(-1).view(tensor.shape) if tensor.is_contiguous() else tensor.detach()


@cache
def _variants(op: Op[..., Any]) -> Variants:
    return Variants(op.traced_definition, op.name)


def _token_dims(op: Op[..., Any], *values: Any) -> Iterator[tuple[Tensor, int]]:
    """Each tensor that has a dim named "tokens", with that dim, which is compiled as dynamic."""
    for name, value in zip(op.signature.parameters, values, strict=True):
        if value is not None and name in op.types and "tokens" in op.types[name].dims:
            yield value, op.types[name].axis_of("tokens", value)

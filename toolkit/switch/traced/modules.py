"""The traced steps of a module of plain PyTorch. Dynamo reads it, since any of its Python may matter."""

from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from graphswitch.graphs.modules.piecewise import Weights
from graphswitch.graphs.modules.stepper import Call, Stepper
from graphswitch.graphs.recording import is_recording
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.models.side_table import kept_for
from graphswitch.ops.runtime.scope import Scope
from graphswitch.ops.runtime.torch_internals import is_autocasting
from graphswitch.switch.swapped.dispatch import current_swap, with_swap


def run_module(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], scope: Scope
) -> tuple[Any, str | None]:
    """Its result, and why it was not captured, if so. Call it swapped. Raises NotStatic before anything has run."""
    if is_autocasting():
        raise NotStatic("autocast is enabled")
    if is_recording(scope):
        raise NotStatic("it is a part of a function that is being captured")
    swap, name = current_swap(), type(module).__name__
    assert swap is not None
    weights = Weights((id(swap.limits), swap.copies and swap.copies.version), swap.copies)
    call = Call(scope, partial(with_swap, swap), weights)
    result = with_swap(None, partial(_stepper_of(module, scope).run, call, module, args, kwargs))
    if call.why_not_compiled is not None:
        scope.fall_back(f"{name} cannot be compiled, because {call.why_not_compiled}; it runs as in replay")
    return result, call.why_not_captured


def forget_problems(module: nn.Module, scope: Scope) -> None:
    with suppress(NotStatic):
        _stepper_of(module, scope).problems.clear()


def _stepper_of(module: nn.Module, scope: Scope) -> Stepper:
    return kept_for(module, ("stepper", scope.mode), partial(Stepper, type(module).__name__, scope.traits.compiles))

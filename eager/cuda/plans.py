"""A launcher's work for one kind of call, kept so that later calls skip it, and Triton's binding of arguments too.

A launcher decides from shapes, strides, alignments and plain values alone, and those make the kind of a call. So if it
has only allocated and launched, another call of that kind needs the same binaries and constants, on its own tensors.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphswitch.ops.runtime.torch_internals import TorchDispatchMode, incompatibility
from graphswitch.ops.runtime.trees import tensors_in

_planner: ContextVar["_Planner | None"] = ContextVar("graphswitch_planner", default=None)


class Launchable:
    """Decorates each Triton function that a launcher calls, so that a plan can note the launch."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **options: Any) -> None:
            binary = self._function[grid](*args, **options)
            if (planner := _planner.get()) is not None:
                planner.launches.append((binary[(*grid, 1, 1)[:3]], args))

        return launch


class _Hole(int):
    """Stands for the tensor of this index, among a call's inputs and then its allocations."""


class _Launch(NamedTuple):
    run: Callable[..., None]
    arguments: tuple[Any, ...]
    places: tuple[int, ...]  # of the arguments that are or hold holes


class Plan(NamedTuple):
    allocations: list[tuple[torch.Size, torch.dtype]]
    launches: list[_Launch]
    result: Any

    def run(self, inputs: list[Tensor]) -> Any:
        tensors = inputs + [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in self.allocations]
        for run, template, places in self.launches:
            arguments = list(template)
            for place in places:
                arguments[place] = _filled(template[place], tensors)
            run(*arguments)
        return _filled(self.result, tensors)


def _filled(template: Any, tensors: Sequence[Tensor]) -> Any:
    if type(template) is _Hole:
        return tensors[template]
    return tuple([_filled(each, tensors) for each in template]) if type(template) is tuple else template


class _Planner(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.allocations: list[Tensor] = []
        self.launches: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self.has_other_work = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.new_empty.default:
            self.allocations.append(result)
        elif not (function.is_view and isinstance(result, Tensor) and _start(result) == _start(args[0])):
            self.has_other_work = True
        return result


def _start(tensor: Tensor) -> tuple[int, torch.dtype]:
    """All that a launch takes from a tensor."""
    return tensor.data_ptr(), tensor.dtype


def run_and_plan(launcher: Callable[[], Any], inputs: list[Tensor]) -> tuple[Any, Plan | None]:
    """The launcher's result, and its plan if it can have one."""
    if incompatibility("capture") is not None:  # this torch's calls cannot be watched
        return launcher(), None
    planner = _Planner()
    token = _planner.set(planner)
    try:
        with planner:
            inputs[0].new_empty(0)
            is_seeing = bool(planner.allocations)  # a caller may have switched dispatch modes off
            planner.allocations.clear()
            result = launcher()
    finally:
        _planner.reset(token)
    if not is_seeing or planner.has_other_work:
        return result, None
    return result, _plan(planner, inputs, result)


def _plan(planner: _Planner, inputs: list[Tensor], result: Any) -> Plan | None:
    tensors = inputs + planner.allocations
    holes = {_start(tensor): _Hole(index) for index, tensor in enumerate(tensors)}
    if len(holes) < len(tensors):  # of two that start at one place, it is not known which the launcher has passed
        return None
    allocated = {id(tensor) for tensor in planner.allocations}
    if any(id(tensor) not in allocated for tensor in tensors_in(result)):  # a plan makes no views
        return None

    def template(value: Any) -> Any:
        if isinstance(value, Tensor):
            return holes[_start(value)]
        return tuple(map(template, value)) if isinstance(value, tuple) else value

    launches = []
    for run, arguments in planner.launches:
        places = tuple(place for place, value in enumerate(arguments) if list(tensors_in(value)))
        launches.append(_Launch(run, template(arguments), places))
    return Plan([(each.shape, each.dtype) for each in planner.allocations], launches, template(result))

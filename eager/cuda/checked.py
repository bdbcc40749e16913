"""Wraps a CUDA kernel: the arguments are validated, and each binary passes a self-test before its first use."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphswitch.ops.runtime.oracle import disagreement, results_of
from graphswitch.ops.runtime.registry import Arguments, Op, Values
from graphswitch.ops.runtime.scope import is_invariant
from graphswitch.ops.runtime.shapes import FLOATS
from graphswitch.ops.runtime.torch_internals import tree_map_only
from graphswitch.ops.runtime.trees import tensors_in

from .plans import Plan, run_and_plan
from .samples import samples_of
from .self_test_inputs import binary_of, calls_like, judged_part
from .shortage import is_shortage, summary, with_room

_MAX_CALLS = 4096  # kinds of call that are remembered
_DURING_CAPTURE = "it cannot be tried during a capture"


class _Trial(NamedTuple):
    """One self-test."""

    on_device: Arguments  # for the kernel
    on_cpu: Arguments  # for the definition, which may be given only a part of the weights
    judged: Callable[[Tensor], Tensor]  # takes from the kernel's output the part that the definition computes


class CheckedKernel:
    """Declines a binary that has failed to build, or has disagreed with the definition, on a device.

    A shortage of memory or disk space is raised, and is not held against the kernel.
    """

    def __init__(self, op: Op[..., Any], library: str, stem: str, device: str) -> None:
        self._op, self._library, self._stem, self._device = op, library, stem, device
        self._problems: dict[Hashable, str] = {}  # the problem with each kind of call, or "" for none
        self._plans: dict[Hashable, Plan | None] = {}  # for kinds with no problem; None if it cannot be planned
        self._trials: dict[Hashable, str] = {}  # the problem with each device and binary

    def __call__(self, *values: Any) -> Any:
        if not isinstance(values[0], Tensor) or values[0].device.type != self._device:
            return NotImplemented
        tensors: list[Tensor] = []
        key, device = (_kind(values, tensors), is_invariant()), values[0].device
        with torch.cuda.device(device.index):
            try:
                launch: Callable[[], Any] | None
                if (plan := self._plans.get(key)) is not None:
                    launch = partial(plan.run, tensors)
                elif (launch := self._launcher(key, values, tensors)) is None:
                    return NotImplemented
                return launch() if self._op.mutates else with_room(launch)
            except Exception as error:
                if is_shortage(error) or key not in self._problems:
                    raise
                self._plans.pop(key, None)
                self._problems[key] = self._failure(device, error)
                return NotImplemented

    @cached_property
    def module(self) -> ModuleType:
        return import_module(f"graphswitch.eager.{self._library}.{self._stem}")

    def explain(self, values: Values) -> str | None:
        if not isinstance(values[0], Tensor) or values[0].device.type != self._device:
            return None
        return self._problems.get((_kind(values, []), is_invariant()), _DURING_CAPTURE)

    def trial_of(self, values: Values) -> Arguments:
        """A small call that Triton serves with the same binaries."""
        calls = calls_like(self._op, values)
        return next(call for call in calls if self._variant([*call.values()]) == self._variant(values))

    def _launcher(self, key: Hashable, values: Values, tensors: list[Tensor]) -> Callable[[], Any] | None:
        """None if the call is declined. A kind of call is planned when it comes for the second time."""
        is_known = key in self._problems
        problem = self._problems.get(key) if is_known else self._check_first_call(key, values)
        if problem:
            return None
        launch = partial(getattr(self.module, self._op.name), *values)
        if not is_known or key in self._plans or self._library != "triton":
            return launch

        def launch_and_plan() -> Any:
            result, self._plans[key] = run_and_plan(launch, tensors)
            return result

        return launch_and_plan

    def _check_first_call(self, key: Hashable, values: Values) -> str:
        """The problem with this kind of call, or "" for none. It is remembered, unless a capture has put it off."""
        self._op.validate(values)
        if len(self._problems) >= _MAX_CALLS:
            self._problems.clear()
            self._plans.clear()
        tensors = list(tensors_in(values))
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        if not dtypes <= set(FLOATS) or not all(map(_is_plain, tensors)):
            self._problems[key] = problem = "its CUDA kernel takes only plain bfloat16, float16 or float32 tensors"
            return problem
        device = tensors[0].device
        dtype = next((each for each in FLOATS if each in dtypes), torch.float32)
        try:
            binary = binary_of(self._op, values) if self._library == "triton" else dtype
            trial = device, binary, is_invariant(), self._variant(values)
            if trial not in self._trials:
                if torch.cuda.is_current_stream_capturing():  # a trial reads on the host; a later call will make it
                    return _DURING_CAPTURE
                self._trials[trial] = with_room(partial(self._try, values, dtype))
        except Exception as error:
            if is_shortage(error):
                raise
            self._problems[key] = problem = self._failure(device, error)
            return problem
        return self._problems.setdefault(key, self._trials[trial])

    def _variant(self, values: Sequence[Any]) -> Hashable:
        """Calls of one variant run the same lines of the kernel."""
        options: list[Hashable] = []
        for parameter, value in zip(self._op.signature.parameters.values(), values, strict=True):
            if isinstance(parameter.default, bool):
                options.append(bool(value))
            elif isinstance(value, str):
                options.append(value)
            else:
                options.append(value is None)
        if hasattr(self.module, "variant"):
            options.append(self.module.variant(*values))
        return tuple(options)

    def _try(self, values: Values, dtype: torch.dtype) -> str:
        op, device = self._op, values[0].device
        for arguments, on_cpu, judged in self._trials_for(values, dtype):
            try:
                output = getattr(self.module, op.name)(*arguments.values())
            except Exception as error:
                if is_shortage(error):
                    raise
                return self._failure(device, error)
            results = results_of(op, tree_map_only(Tensor, judged, output), arguments)
            with torch.device("cpu"):
                results = {name: tensor.cpu() for name, tensor in results.items()}
                if difference := disagreement(op, on_cpu, results, as_met=self._library == "triton"):
                    return f"its {self._library} kernel failed its check on {device}: {difference}"
        return ""

    def _trials_for(self, values: Values, dtype: torch.dtype) -> Iterator[_Trial]:
        if self._library == "triton":
            arguments = self.trial_of(values)
            on_cpu, judged = judged_part(self._op, arguments)
            yield _Trial(arguments, on_cpu, judged)
            return
        # CuPy's one binary serves every size, so any inputs will do for it.
        with torch.device("cpu"):
            samples = samples_of(self._op, dtype, lambda drawn: self._variant(drawn) == self._variant(values))
        for sample in samples:
            on_device = tree_map_only(Tensor, lambda tensor: tensor.to(values[0].device, copy=True), sample)
            yield _Trial(on_device, on_cpu=sample, judged=lambda output: output)

    def _failure(self, device: torch.device, error: Exception) -> str:
        return f"its {self._library} kernel could not be built or run on {device} ({summary(error)})"


def _kind(values: Sequence[Any], tensors: list[Tensor]) -> Hashable:
    """All that validation, the binary and the launcher depend on. The tensors are appended to the list."""
    kind: list[Hashable] = [id(type(values))]
    for value in values:
        if value is None:
            kind.append(None)
        elif isinstance(value, Tensor):
            tensors.append(value)
            place = (value.stride(), value.data_ptr() % 16) if _is_plain(value) else None
            kind.append((value.shape, value.dtype, value.device, place))
        elif isinstance(value, (list, tuple)):
            kind.append(_kind(value, tensors))
        elif isinstance(value, (int, str)):
            kind.append((id(type(value)), value))
        elif isinstance(value, float):
            kind.append(value.hex())
        else:  # such as one of NumPy's numbers
            kind.append((id(type(value)), repr(value)))
    return tuple(kind)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_neg()

"""What stands between an op and its CUDA kernel: the arguments are validated, and the kernel is tried once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from graphswitch.ops.runtime.oracle import disagreement, results_of
from graphswitch.ops.runtime.registry import Arguments, Op, Values
from graphswitch.ops.runtime.scope import is_invariant
from graphswitch.ops.runtime.shapes import FLOATS
from graphswitch.ops.runtime.torch_internals import tree_map_only
from graphswitch.ops.runtime.trees import tensors_in

from .samples import samples_of
from .self_test_inputs import binary_of, calls_like, judged_part
from .shortage import is_shortage, summary, with_room

_MAX_CALLS = 4096  # kinds of call that are remembered

Trial = tuple[Arguments, Arguments, Callable[[Tensor], Tensor]]
"""A call on the device, the one on the CPU that judges it, and what of its output the second gives."""


class CheckedKernel:
    """Declines a binary that has failed to build, or has disagreed with the definition, on a device.

    A shortage of memory or disk space is raised, and is not held against the kernel.
    """

    def __init__(self, op: Op[..., Any], library: str, stem: str, device: str) -> None:
        self._op, self._library, self._stem, self._device = op, library, stem, device
        self._calls: dict[Hashable, str] = {}  # the problem with each kind of call, or "" for none
        self._trials: dict[Hashable, str] = {}  # likewise, for each device and binary

    def __call__(self, *values: Any) -> Any:
        if not isinstance(values[0], Tensor) or values[0].device.type != self._device:
            return NotImplemented
        key, device = (_kind(values), is_invariant()), values[0].device
        with torch.cuda.device(device.index):
            try:
                problem = self._calls.get(key)
                if self._admit(key, values) if problem is None else problem:
                    return NotImplemented
                launch = partial(getattr(self.module, self._op.name), *values)
                return launch() if self._op.mutates else with_room(launch)
            except Exception as error:
                if is_shortage(error) or key not in self._calls:
                    raise
                self._calls[key] = self._failure(device, error)
                return NotImplemented

    @cached_property
    def module(self) -> ModuleType:
        return import_module(f"graphswitch.eager.{self._library}.{self._stem}")

    def explain(self, values: Values) -> str | None:
        if not isinstance(values[0], Tensor) or values[0].device.type != self._device:
            return None
        return self._calls.get((_kind(values), is_invariant()), "it cannot be tried during a capture")

    def trial_of(self, values: Values) -> Arguments:
        """A small call that Triton serves with the same binaries."""
        calls = calls_like(self._op, values)
        return next(call for call in calls if self._variant([*call.values()]) == self._variant(values))

    def _admit(self, key: Hashable, values: Values) -> bool:
        """Whether there is a problem."""
        self._op.validate(values)
        if len(self._calls) >= _MAX_CALLS:
            self._calls.clear()
        tensors = list(tensors_in(values))
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        if not dtypes <= set(FLOATS) or not all(map(_is_plain, tensors)):
            self._calls[key] = "its CUDA kernel takes only plain bfloat16, float16 or float32 tensors"
            return True
        device, dtype = tensors[0].device, next((each for each in FLOATS if each in dtypes), torch.float32)
        try:
            binary = binary_of(self._op, values) if self._library == "triton" else dtype
            if (trial := (device, binary, is_invariant(), self._variant(values))) not in self._trials:
                if torch.cuda.is_current_stream_capturing():  # a trial reads on the host; a later call will make it
                    return True
                self._trials[trial] = with_room(partial(self._try, values, dtype))
        except Exception as error:
            if is_shortage(error):
                raise
            self._calls[key] = self._failure(device, error)
            return True
        return bool(self._calls.setdefault(key, self._trials[trial]))

    def _variant(self, values: Sequence[Any]) -> Hashable:
        """Calls of one variant run the same lines of the kernel."""
        options = [
            bool(value) if isinstance(parameter.default, bool) else value if isinstance(value, str) else value is None
            for parameter, value in zip(self._op.signature.parameters.values(), values, strict=True)
        ]
        return *options, self.module.variant(*values) if hasattr(self.module, "variant") else None

    def _try(self, values: Values, dtype: torch.dtype) -> str:
        op, device = self._op, values[0].device
        for arguments, on_the_cpu, judged in self._trials_for(values, dtype):
            try:
                output = getattr(self.module, op.name)(*arguments.values())
            except Exception as error:
                if is_shortage(error):
                    raise
                return self._failure(device, error)
            results = results_of(op, tree_map_only(Tensor, judged, output), arguments)
            with torch.device("cpu"):
                results = {name: tensor.cpu() for name, tensor in results.items()}
                if difference := disagreement(op, on_the_cpu, results, as_met=self._library == "triton"):
                    return f"its {self._library} kernel failed its check on {device}: {difference}"
        return ""

    def _trials_for(self, values: Values, dtype: torch.dtype) -> Iterator[Trial]:
        """CuPy's one binary serves every size, so any inputs will do for it."""
        if self._library == "triton":
            yield (arguments := self.trial_of(values)), *judged_part(self._op, arguments)
            return
        with torch.device("cpu"):
            samples = samples_of(self._op, dtype, lambda drawn: self._variant(drawn) == self._variant(values))
        for sample in samples:
            yield tree_map_only(Tensor, lambda t: t.to(values[0].device, copy=True), sample), sample, lambda t: t

    def _failure(self, device: torch.device, error: Exception) -> str:
        return f"its {self._library} kernel could not be built or run on {device} ({summary(error)})"


def _kind(value: Any) -> Hashable:
    """All that validation and the binary depend on."""
    if value is None:
        return None
    if isinstance(value, Tensor):
        place = (value.stride(), value.data_ptr() % 16) if _is_plain(value) else None
        return id(type(value)), value.shape, value.dtype, value.device, place
    if isinstance(value, (list, tuple)):
        return id(type(value)), *map(_kind, value)
    return id(type(value)), value if isinstance(value, (int, str)) else isinstance(value, float) and not value


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_neg()

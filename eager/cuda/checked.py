"""What stands between an op and its CUDA kernel: the arguments are validated, and the kernel is tried once."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from graphswitch.ops.oracle import disagreement, results_of
from graphswitch.ops.registry import Op, Values, tensors_in
from graphswitch.ops.scope import is_invariant
from graphswitch.ops.shapes import FLOATS

from .samples import samples_of

_MOST_CALLS = 4096  # kinds of call that are remembered
_TRIALS = {"triton": 1, "cupy": 6}  # each input costs Triton a compile


class CheckedKernel:
    """Declines from the moment that it has failed to build, or has disagreed with the definition, on a device."""

    def __init__(self, op: Op[..., Any], library: str, stem: str, device: str) -> None:
        self._op, self._library, self._stem, self._device = op, library, stem, device
        self._calls: dict[Hashable, str] = {}  # the problem with each kind of call, or "" for none
        self._trials: dict[Hashable, str] = {}  # likewise, by device, dtype and variant

    def __call__(self, *values: Any) -> Any:
        if not isinstance(values[0], Tensor) or values[0].device.type != self._device:
            return NotImplemented
        key, device = (_kind(values), is_invariant()), values[0].device
        with torch.cuda.device(device):
            problem = self._calls.get(key)
            if problem is None:
                if len(self._calls) >= _MOST_CALLS:
                    self._calls.clear()
                problem = self._admit(key, values)
            if problem:
                return NotImplemented
            try:
                return getattr(self.module, self._op.name)(*values)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # these sizes need a build of their own, and it has failed
                self._calls[key] = self._failure(device, error)
                return NotImplemented

    @cached_property
    def module(self) -> ModuleType:
        return import_module(f"graphswitch.eager.{self._library}.{self._stem}")

    def explain(self, values: Values) -> str | None:
        if not isinstance(values[0], Tensor) or values[0].device.type != self._device:
            return None
        return self._calls.get((_kind(values), is_invariant()))

    def _admit(self, key: Hashable, values: Values) -> str:
        self._op.validate(values)
        tensors = list(tensors_in(values))
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        if not dtypes <= set(FLOATS) or not all(map(_is_plain, tensors)):
            return self._calls.setdefault(key, "its CUDA kernel takes only plain bfloat16, float16 or float32 tensors")
        device, dtype = tensors[0].device, next((each for each in FLOATS if each in dtypes), torch.float32)
        try:
            trial = device, dtype, is_invariant(), self._variant(values)
            if trial not in self._trials:
                if torch.cuda.is_current_stream_capturing():  # a trial reads on the host; a later call will make it
                    return "it cannot be tried during a capture"
                self._trials[trial] = self._try(device, dtype, trial[-1])
            problem = self._trials[trial]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            problem = self._failure(device, error)
        return self._calls.setdefault(key, problem)

    def _variant(self, values: Sequence[Any]) -> Hashable:
        """Calls of one variant run the same lines of the kernel."""
        options = [
            bool(value) if isinstance(parameter.default, bool) else value if isinstance(value, str) else value is None
            for parameter, value in zip(self._op.signature.parameters.values(), values, strict=True)
        ]
        return *options, self.module.variant(*values) if hasattr(self.module, "variant") else None

    def _try(self, device: torch.device, dtype: torch.dtype, variant: Hashable) -> str:
        with torch.device("cpu"):
            samples = samples_of(self._op, dtype, lambda values: self._variant(values) == variant)
        for arguments in samples[: _TRIALS[self._library]]:
            copies = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), arguments)
            try:
                output = getattr(self.module, self._op.name)(*copies.values())
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return self._failure(device, error)
            results = {name: tensor.cpu() for name, tensor in results_of(self._op, output, copies).items()}
            with torch.device("cpu"):
                if difference := disagreement(self._op, arguments, results):
                    return f"its {self._library} kernel failed its check on {device}: {difference}"
        return ""

    def _failure(self, device: torch.device, error: Exception) -> str:
        lines = str(error).strip().splitlines() or [""]
        return f"its {self._library} kernel could not be built or run on {device} ({type(error).__name__}: {lines[-1]})"


def _kind(value: Any) -> Hashable:
    """All that validation depends on."""
    if isinstance(value, Tensor):
        return id(type(value)), value.shape, value.dtype, value.device, value.layout, value.is_neg()
    if isinstance(value, list | tuple):
        return id(type(value)), *map(_kind, value)
    return id(type(value)), value if isinstance(value, int | str) else None


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_neg()

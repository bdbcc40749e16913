"""Judges every op call of a run on its own inputs, so that the first wrong one is not blamed on those after it."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import graphswitch.ops as ops
from graphswitch.graphs.identity import aliases
from graphswitch.graphs.inductor import INDUCTOR
from graphswitch.graphs.memory import span
from graphswitch.graphs.recording import Recording
from graphswitch.models.parts import Decoder
from graphswitch.ops.runtime.oracle import disagreement, results_of
from graphswitch.ops.runtime.registry import DEFINITION, Arguments, Op, Values
from graphswitch.ops.runtime.scope import FallbackError, Scope
from graphswitch.ops.runtime.tolerance import same_values
from graphswitch.ops.runtime.torch_internals import tree_map_only
from graphswitch.ops.runtime.trees import tensors_in

from .result import Cause, Fault
from .retrace import Judge, Retrace
from .staleness import CallLog

_MIN_WEIGHT_BYTES = 2**20  # a tensor this large that an op does not write is taken to be a weight


@dataclass
class Finding:
    """A fault, with what it takes to show it again."""

    fault: Fault
    op: Op[..., Any] | None = None
    arguments: Arguments | None = None
    observed: dict[str, Tensor] | None = None
    kernel: str | None = None
    device: str = "cpu"


class AuditedCall(NamedTuple):
    """One op call. Each checksum comes with its row count, so that a padded run's first rows can be compared."""

    op: Op[..., Any]
    layer: int | None
    step: int | None
    checksums: list[tuple[int, int]]  # for each result, its rows and their CRC


class Audit:
    """While it is in force nothing is replayed: what a recording stands for runs op by op, and is compared with it."""

    def __init__(self, earlier: Sequence[AuditedCall] = ()) -> None:
        self.finding: Finding | None = None
        self.seen: list[AuditedCall] = []
        self.first_changed: AuditedCall | None = None  # the first call whose bits are not those in `earlier`
        self.dtypes: set[torch.dtype] = set()
        self.step = 0
        self._earlier = earlier
        self._layers: dict[int, int | None] | None = None  # by a weight's address
        self._layer: int | None = None
        self._log: CallLog | None = None
        self._heavy: list[tuple[Values, Any]] | None = None  # the compiled part's op calls, with their results

    def begin(self, decoder: Decoder) -> None:
        self.step = 0
        self._layers = {w.data_ptr(): index for index, layer in enumerate(decoder.layers) for w in tensors_in(layer)}
        self._layers |= {w.data_ptr(): None for w in tensors_in((decoder.embedding, decoder.final_norm, decoder.head))}

    def enter(self, model: nn.Module, is_next_step: bool) -> None:
        """A model that runs its own code. A weight's layer is the first number in its name."""
        self.step = self.step + 1 if is_next_step else 0
        self._layer = None
        self._layers = {
            weight.data_ptr(): next((int(part) for part in name.split(".") if part.isdigit()), None)
            for name, weight in model.named_parameters()
        }

    def op_call(self, op: Op[..., Any], scope: Scope, values: Values, run: Callable[[Scope], Any]) -> Any:
        self._update_layer(op, values)
        self.dtypes.update(tensor.dtype for tensor in tensors_in(values) if tensor.is_floating_point())
        arguments = dict(zip(op.signature.parameters, values, strict=True))
        before = _snapshot(op, values) if self.finding is None else None
        with scope.inner(scope.mode) as inner:
            inner.audit = None  # the ops that a kernel calls are not judged
            try:
                output = run(inner)
            except Exception as error:
                if self.finding is None and not isinstance(error, FallbackError):
                    op.validate(values)  # which raises if the arguments were at fault
                    self.finding = Finding(Fault("kernel", f"it raised {error!r}", op.name, self._layer, self._step))
                raise
        results = results_of(op, output, arguments)
        kernel = next(iter(inner.report.kernels.get(op.name, ())), DEFINITION)
        if before is not None and kernel != DEFINITION:
            observed = {name: tensor.cpu() for name, tensor in results.items()}
            if wrong := disagreement(op, before, observed, as_met=True) or _changed_input(op, before, arguments):
                self._note_finding(op, kernel, self._layer, wrong, before, results)
        self._note_call(op, values, output)
        return output

    def in_place_of(self, recording: Recording | None, function: Callable[[], Any]) -> Any:
        self._log = log = CallLog()
        try:
            result = function()
        finally:
            self._log = None
        if recording is not None and self.finding is None and (stale := log.first_stale(recording)):
            op, layer, problem = stale
            self.finding = Finding(Fault("capture", problem, op.name, layer, self._step))
        return result

    def compiled_part(self, scope: Scope, compiled: Callable[..., Any], plain: Callable[..., Any], args: Values) -> Any:
        weights, *inputs = args
        copies = [arg.clone() if isinstance(arg, Tensor) else arg for arg in inputs]
        heavy: list[tuple[Values, Any]] = []
        self._heavy = heavy
        try:
            result = compiled(*args)
        finally:
            self._heavy = None
        if self._log is not None:
            self._log.made(result)
        if self.finding is None:
            retrace = Retrace(heavy, self._expect)
            with scope.inner(scope.mode, retrace):
                retrace.match(plain(weights, *copies), result)
        return result

    def _expect(self, op: Op[..., Any], values: Values) -> Judge:
        self._update_layer(op, values)
        before = None if op.opaque else _snapshot(op, values)
        layer = self._layer

        def judge(output: Tensor) -> None:
            if before is not None and (difference := disagreement(op, before, {"output 0": output.cpu()}, as_met=True)):
                self._note_finding(op, INDUCTOR, layer, difference, before, {"output 0": output})

        return judge

    @property
    def _step(self) -> int | None:
        """None where no model is running, as in a function of the user's own ops."""
        return None if self._layers is None else self.step

    def _update_layer(self, op: Op[..., Any], values: Values) -> None:
        """Work out which layer is running from the weights that the op was given."""
        if op in (ops.pack_tokens, ops.rope_angles):
            self._layer = None
        if self._layers:
            for tensor in tensors_in(values):
                self._layer = self._layers.get(tensor.data_ptr(), self._layer)

    def _note_finding(
        self,
        op: Op[..., Any],
        kernel: str,
        layer: int | None,
        detail: str,
        before: Arguments,
        observed: dict[str, Tensor],
    ) -> None:
        if self.finding is not None:
            return
        where = kernel
        if not self._layers:
            where += f", in call {sum(call.op is op for call in self.seen) + 1} of this op"
        cause: Cause = "compiler" if kernel == INDUCTOR else "kernel"
        self.finding = Finding(
            Fault(cause, f"{where}: {detail}", op.name, layer, self._step),
            op=op,
            arguments=tree_map_only(Tensor, _copy, before),
            observed={name: tensor.to("cpu", copy=True) for name, tensor in observed.items()},
            kernel=kernel,
            device=str(next((tensor.device for tensor in observed.values()), "cpu")),
        )

    def _note_call(self, op: Op[..., Any], values: Values, output: Any) -> None:
        outputs = [tensor.reshape(1) if tensor.ndim == 0 else tensor for tensor in tensors_in(output)]
        self.seen.append(
            AuditedCall(op, self._layer, self._step, [(len(tensor), _checksum(tensor)) for tensor in outputs])
        )
        if self.first_changed is None and len(self.seen) <= len(self._earlier):
            pairs = zip(outputs, self._earlier[len(self.seen) - 1].checksums, strict=False)
            if any(_checksum(tensor[:rows]) != checksum for tensor, (rows, checksum) in pairs):
                self.first_changed = self.seen[-1]
        if self._log is not None:
            self._log.add(op, self._layer, values)
            self._log.made(output)
        if self._heavy is not None:  # compiled code reuses its buffers, so the activations are copied
            first = values[0].clone() if values[0].is_floating_point() else values[0]
            self._heavy.append(((first, *values[1:]), tree_map_only(Tensor, Tensor.clone, output)))


def _snapshot(op: Op[..., Any], values: Values) -> Arguments:
    """The arguments on the CPU. What the op may change is copied, and weights are not."""
    snapshot = {}
    for name, value in zip(op.signature.parameters, values, strict=True):
        is_small = isinstance(value, Tensor) and value.nbytes < _MIN_WEIGHT_BYTES
        if name in op.mutates or is_small:
            snapshot[name] = tree_map_only(Tensor, _copy, value)
        else:
            snapshot[name] = tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), value)
    return snapshot


def _copy(tensor: Tensor) -> Tensor:
    """On the CPU, and with the same strides, which may be what a kernel gets wrong."""
    elements = span(tensor.shape, tensor.stride()) if tensor.numel() else 0
    memory = tensor.detach().as_strided((elements,), (1,)).to("cpu", copy=True)
    return memory.as_strided(tensor.shape, tensor.stride())


def _changed_input(op: Op[..., Any], before: Arguments, after: Arguments) -> str | None:
    written = op.mutated(list(after.values()))
    for name, value in after.items():
        is_copied = isinstance(value, Tensor) and not aliases(value, written) and value.nbytes < _MIN_WEIGHT_BYTES
        if is_copied and not same_values(before[name], value.cpu()):
            return f"it changed its input {name}"
    return None


def _checksum(tensor: Tensor) -> int:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().flatten())
    return zlib.crc32(flat.view(torch.uint8).numpy().data)

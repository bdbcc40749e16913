"""Runs a function in each mode, gives each a verdict, and finds what is at fault."""

import asyncio
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphswitch.choices import MODES, checked_mode
from graphswitch.models.inspection.registry import description_of
from graphswitch.ops.runtime.registry import DEFINITION
from graphswitch.ops.runtime.report import TORCH
from graphswitch.ops.runtime.scope import FallbackError, is_invariant
from graphswitch.ops.runtime.tolerance import model_error, same_values

from .audit import Audit, Finding
from .error_bound import OVER_STOCK, ErrorBound
from .measures import rms
from .own_code import Errors, worst
from .reproducer import write_op_case, write_results_case
from .result import Cause, Fault, ModeResult
from .runs import Run, Unrepeatable
from .verification import Verification


def verify(
    function: Callable[..., Any],
    /,
    *args: Any,
    modes: Sequence[str] = ("eager", "auto", "replay", "graph"),
    tokenizer: Any = None,
    folder: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Verification:
    """Run `function(*args, **kwargs)` in each mode, on the same tokens, and compare. The result has `.ok`.

    Args:
        modes: those to check. `reference` and `eager` always run, since the others are judged by them.
        tokenizer: to show text in place of token ids.
        folder: where the scripts that reproduce faults go; by default, the temporary folder.
    """
    if not callable(function):
        raise TypeError(f"gs.verify takes a function and its arguments, not {type(function).__name__}")
    if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
        raise TypeError(f"tokenizer must be a loaded tokenizer, not {type(tokenizer).__name__}; or leave it out")
    names = [checked_mode(name) for name in ([modes] if isinstance(modes, str) else modes)]

    def decode(tokens: list[int]) -> str:
        valid = [token for token in tokens if token >= 0]
        return " ".join(map(str, valid)) if tokenizer is None else str(tokenizer.decode(valid))

    comparison = _Comparison(
        lambda: _finished(function(*args, **kwargs)), decode, None if folder is None else Path(folder)
    )
    results = {"reference": comparison.reference(), "eager": comparison.eager()}
    results |= {
        name: comparison.other(name) for name in dict.fromkeys(names) if MODES[name].captures or MODES[name].adapts
    }
    if comparison.stock is not None:
        results["stock"] = comparison.stock
    return Verification(results, comparison.allowed)


def _finished(result: Any) -> Any:
    """The result, after running it to its end if it is a generator or a coroutine."""

    async def items() -> list[Any]:
        return [item async for item in result]

    if inspect.isasyncgen(result):
        return asyncio.run(items())
    if inspect.iscoroutine(result):
        return asyncio.run(result)
    return list(result) if inspect.isgenerator(result) else result


class _Comparison:
    """Holds the runs in `reference` and `eager`, by which every other mode is judged."""

    def __init__(self, function: Callable[[], Any], decode: Callable[[list[int]], str], folder: Path | None) -> None:
        self._function = function
        self._folder = folder
        self._leader = Run(function, "reference", leader=None, audit=None)
        self._has_rows = bool(self._leader.rows) and all(row.cached is not None for row in self._leader.rows)
        has_stock = not any(description_of(row.model).keeps_no_cache for row in self._leader.rows)
        self.bound = ErrorBound(self._leader.rows, decode) if self._has_rows and has_stock else None
        self.stock = self.bound.stock if self.bound else None
        self.allowed = self.bound.allowed if self.bound else None
        if calls := self._leader.judged:
            errors = worst([call.stock for call in calls])
            self.stock = self.stock or ModeResult("baseline", max_error=errors.largest, rms_error=errors.rms)
            self.allowed = max(self.allowed or 0, OVER_STOCK * errors.rms, *(call.floor for call in calls))
        self._audit = Audit()
        self._eager = Run(function, "eager", self._leader, self._audit)

    def reference(self) -> ModeResult:
        result = self._measure(self._leader)
        if self._is_off(result):
            self._blame(result, "model", "the ops' own definitions do not give the model's logits", self._leader)
        return result

    def eager(self) -> ModeResult:
        result = self._measure(self._eager)
        if self._audit.finding is not None:
            self._report(result, self._audit.finding, self._eager)
        elif self._is_off(result):
            self._blame(result, "model", "each op is right on its own inputs, but the logits are not", self._eager)
        self._eager_result = result
        return result

    def other(self, mode: str) -> ModeResult:
        run = Run(self._function, mode, self._leader, audit=None)
        result = self._measure(run)
        if set(result.fallbacks) - set(self._eager_result.fallbacks):  # it could not compile, or not capture
            result.verdict = "fell back"
        if result.verdict == "fell back":
            return result
        evidence = _evidence(run)
        is_identical = run.error is None and _all_same(evidence, _evidence(self._eager))
        if is_identical and any(tensor.is_floating_point() for tensor in evidence):
            result.fault = self._eager_result.fault
            result.verdict = "identical bits" if result.fault is None else "diverged"
            return result

        # The bits differ, so the mode runs once more with each op call judged.
        audit = Audit(self._audit.seen)
        audited_run = Run(self._function, mode, self._leader, audit)
        # An exact op cannot be the first to round differently, so it must have been given something else.
        has_wrong_input = _makes_eagers_calls(run) and audit.first_changed is not None and audit.first_changed.op.exact
        if audit.finding is not None:
            self._report(result, audit.finding, run)
        elif has_wrong_input or self._is_off(result) or self._drifts(run):
            # The audited run replays nothing, so if it has the same results, no capture is at fault.
            is_same_uncaptured = run.error is None and all(map(same_values, evidence, _evidence(audited_run)))
            cause: Cause = "compiler" if MODES[mode].compiles and (is_same_uncaptured or not run.rows) else "capture"
            self._blame(result, cause, "its results are off, though each op is right on its own inputs", run, audit)
        elif is_identical and audit.first_changed is None and len(audit.seen) == len(self._audit.seen):
            result.verdict = "identical bits"
        return result

    def _measure(self, run: Run) -> ModeResult:
        kernels = {kernel for each in run.report.kernels.values() for kernel in each}
        fallbacks = list(run.report.fallbacks)
        if isinstance(run.error, FallbackError):
            return ModeResult("fell back", fallbacks=fallbacks)
        if run.error is not None:
            return ModeResult("diverged", fault=Fault("error", repr(run.error)), fallbacks=fallbacks)
        if self._has_rows and len(run.rows) != len(self._leader.rows):
            raise Unrepeatable(run.mode)
        result = ModeResult("within rounding") if self.bound is None else self.bound.measure(run.rows)
        if run.judged:
            so_far = Errors(result.max_error or 0, result.rms_error or 0)
            result.max_error, result.rms_error = worst([so_far, *(call.ours for call in run.judged)])
        result.fallbacks = fallbacks
        not_ours = {DEFINITION, TORCH} if MODES[run.mode].uses_kernels else {TORCH}
        if kernels <= not_ours:
            result.verdict = "fell back"
            result.fallbacks = fallbacks or ["nothing that the function does ran on a kernel of graphswitch's"]
        return result

    def _is_off(self, result: ModeResult) -> bool:
        return self.allowed is not None and (result.rms_error or 0) > self.allowed

    def _drifts(self, run: Run) -> bool:
        """Whether a captured function's results are further from eager's than rounding takes a whole model."""
        allowed = model_error(self._audit.dtypes)
        for ours, eagers in zip(run.captured, self._eager.captured, strict=False):
            if not _all_same(ours.indices, eagers.indices):
                return False  # a token has flipped, so the inputs are no longer the same
            for actual, expected in zip(ours.results, eagers.results, strict=False):
                if expected.is_floating_point() and not same_values(actual, expected):
                    finite = expected.isfinite()
                    max_error = allowed * rms(expected[finite])
                    if actual.shape != expected.shape or not rms((actual - expected)[finite]) <= max_error:
                        return True
        return False

    def _blame(self, result: ModeResult, cause: Cause, detail: str, run: Run, audit: Audit | None = None) -> None:
        """For a fault that no single op shows."""
        fault = Fault(cause, detail)
        if audit is not None and _makes_eagers_calls(run) and (changed := audit.first_changed) is not None:
            fault.op, fault.layer, fault.step = changed.op.name, changed.layer, changed.step
            fault.detail = "on the static buffers, this op is the first whose result is not eager's"
        elif self.bound is not None and result.heat:
            fault.layer = self.bound.first_wrong_layer(result)
        self._report(result, Finding(fault), run)

    def _report(self, result: ModeResult, finding: Finding, run: Run) -> None:
        result.verdict = "diverged"
        result.fault = finding.fault
        try:
            if finding.arguments is not None:
                finding.fault.script = write_op_case(finding, run.mode, is_invariant(), self._folder)
            elif run.error is None:
                expected = _evidence(self._eager)
                if finding.fault.cause == "model" and self.bound is not None:
                    expected = self.bound.exact_logits
                observed = _evidence(run)[: len(expected)]
                finding.fault.script = write_results_case(finding, observed, expected, self._folder)
        except OSError as error:  # the verdict matters more than the script
            finding.fault.detail += f" (its script could not be written: {error})"


def _makes_eagers_calls(run: Run) -> bool:
    """Whether the run's op calls match eager's one for one. A traced step has more of them, and so do drafts."""
    return MODES[run.mode].has_eager_bits and "traced" not in run.report.ways and not run.report.drafts


def _all_same(a: Sequence[Tensor], b: Sequence[Tensor]) -> bool:
    return len(a) == len(b) and all(map(same_values, a, b))


def _evidence(run: Run) -> list[Tensor]:
    """All that a run computed, logits first."""
    rows = [row for row in run.rows if row.logits]
    tensors = [torch.stack(row.logits) for row in rows]
    tensors += [each for row in rows for each in (torch.stack(row.scores), torch.tensor(row.picks))]
    tensors += [row.cached for row in rows if row.cached is not None]
    tensors += [result for call in run.captured for result in call.results]
    if not rows:  # without a `generate` call, what the function returned counts too
        tensors += [torch.tensor(leaf) for leaf in run.returned if type(leaf) is int and abs(leaf) < 2**63]
        tensors += [leaf for leaf in run.returned if isinstance(leaf, Tensor)]
    return tensors

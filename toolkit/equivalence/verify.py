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
from graphswitch.ops.runtime.registry import DEFINITION, TORCH
from graphswitch.ops.runtime.scope import FallbackError, is_invariant
from graphswitch.ops.runtime.tolerance import model_error, same_values

from .audit import Audit, Finding
from .error_bound import OVER_STOCK, ErrorBound, rms
from .own_code import Errors, worst
from .reproducer import write_op_case, write_results_case
from .result import Cause, Fault, ModeResult
from .runs import Run, Unrepeatable
from .verification import Verification


def verify(
    function: Callable[..., Any],
    /,
    *args: Any,
    modes: Sequence[str] = ("eager", "replay", "graph"),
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
    decode = tokenizer.decode if tokenizer is not None else lambda tokens: " ".join(map(str, tokens))
    comparison = _Comparison(
        lambda: _finished(function(*args, **kwargs)),
        lambda tokens: str(decode([token for token in tokens if token >= 0])),
        None if folder is None else Path(folder),
    )
    results = {"reference": comparison.reference(), "eager": comparison.eager()}
    results |= {name: comparison.other(name) for name in dict.fromkeys(names) if MODES[name].captures}
    return Verification(results | ({} if comparison.stock is None else {"stock": comparison.stock}), comparison.allowed)


def _finished(result: Any) -> Any:
    """The result, after running it to its end if it is a generator or a coroutine."""

    async def items() -> list[Any]:
        return [item async for item in result]

    if inspect.isasyncgen(result) or inspect.iscoroutine(result):
        return asyncio.run(items() if inspect.isasyncgen(result) else result)
    return list(result) if inspect.isgenerator(result) else result


class _Comparison:
    """Holds the runs in `reference` and `eager`, by which every other mode is judged."""

    def __init__(self, function: Callable[[], Any], decode: Callable[[list[int]], str], folder: Path | None) -> None:
        self._function, self._folder = function, folder
        self._leader = Run(function, "reference", None, None)
        self._has_rows = bool(self._leader.rows) and all(row.cached is not None for row in self._leader.rows)
        has_stock = not any(description_of(row.model).keeps_no_cache for row in self._leader.rows)
        self.bound = ErrorBound(self._leader.rows, decode) if self._has_rows and has_stock else None
        self.stock = self.bound.stock if self.bound else None
        self.allowed = self.bound.allowed if self.bound else None
        if calls := self._leader.judged:
            errors = worst([call.stock for call in calls])
            self.stock = self.stock or ModeResult("baseline", *errors)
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
        run = Run(self._function, mode, self._leader, None)
        result = self._measure(run)
        if set(result.fallbacks) - set(self._eager_result.fallbacks):  # it could not compile, or not capture
            result.verdict = "fell back"
        if result.verdict == "fell back":
            return result
        evidence, eagers = _evidence(run), _evidence(self._eager)
        is_identical = run.error is None and len(evidence) == len(eagers) and all(map(same_values, evidence, eagers))
        if is_identical and any(tensor.is_floating_point() for tensor in evidence):
            result.fault = self._eager_result.fault
            result.verdict = "identical bits" if result.fault is None else "diverged"
            return result

        # The bits differ, so the mode runs once more with each op call judged.
        audit = Audit(self._audit.seen)
        shadow = Run(self._function, mode, self._leader, audit)
        # An exact op cannot be the first to round differently, so it must have been given something else.
        is_alike = (
            MODES[mode].has_eager_bits and "traced" not in run.report.ways
        )  # a traced step has more ops than eager's
        is_misfed = is_alike and audit.first_changed is not None and audit.first_changed.op.exact
        if audit.finding is not None:
            self._report(result, audit.finding, run)
        elif is_misfed or self._is_off(result) or self._drifts(run):
            is_compiled = (
                MODES[mode].compiles and all(map(same_values, evidence, _evidence(shadow))) and run.error is None
            )
            detail = "its results are off, though each op is right on its own inputs"
            cause: Cause = "compiler" if is_compiled or (MODES[mode].compiles and not run.rows) else "capture"
            self._blame(result, cause, detail, run, audit)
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
        ran = kernels - ({DEFINITION, TORCH} if MODES[run.mode].uses_kernels else {TORCH})
        if not ran:
            result.verdict = "fell back"
            result.fallbacks = fallbacks or ["nothing that the function does ran on a kernel of graphswitch's"]
        return result

    def _is_off(self, result: ModeResult) -> bool:
        return self.allowed is not None and (result.rms_error or 0) > self.allowed

    def _drifts(self, run: Run) -> bool:
        """Whether a captured function's results are further from eager's than rounding takes a whole model."""
        allowed = model_error(self._audit.dtypes)
        for ours, eagers in zip(run.captured, self._eager.captured, strict=False):
            if len(ours.indices) != len(eagers.indices) or not all(map(same_values, ours.indices, eagers.indices)):
                return False  # a token has flipped, so the inputs are no longer the same
            for actual, expected in zip(ours.results, eagers.results, strict=False):
                if expected.is_floating_point() and not same_values(actual, expected):
                    finite = expected.isfinite()
                    most = allowed * rms(expected[finite])
                    if actual.shape != expected.shape or not rms((actual - expected)[finite]) <= most:
                        return True
        return False

    def _blame(self, result: ModeResult, cause: Cause, detail: str, run: Run, audit: Audit | None = None) -> None:
        """For a fault that no single op shows."""
        fault = Fault(cause, detail)
        is_alike = MODES[run.mode].has_eager_bits and "traced" not in run.report.ways
        if audit is not None and is_alike and audit.first_changed is not None:
            fault.op, fault.layer, fault.step = audit.first_changed.op.name, *audit.first_changed[1:3]
            fault.detail = "on the static buffers, this op is the first whose result is not eager's"
        elif self.bound is not None and result.heat:
            fault.layer = self.bound.first_wrong_layer(result)
        self._report(result, Finding(fault), run)

    def _report(self, result: ModeResult, finding: Finding, run: Run) -> None:
        result.verdict, result.fault = "diverged", finding.fault
        try:
            if finding.arguments is not None:
                finding.fault.script = write_op_case(finding, run.mode, is_invariant(), self._folder)
            elif run.error is None:
                expected = _evidence(self._eager)
                if finding.fault.cause == "model" and self.bound is not None:
                    expected = self.bound.exact_logits
                finding.fault.script = write_results_case(
                    finding, _evidence(run)[: len(expected)], expected, self._folder
                )
        except OSError as error:  # the verdict matters more than the script
            finding.fault.detail += f" (its script could not be written: {error})"


def _evidence(run: Run) -> list[Tensor]:
    """All that a run computed, logits first."""
    rows = [row for row in run.rows if row.logits]
    tensors = [torch.stack(row.logits) for row in rows]
    tensors += [each for row in rows for each in (torch.stack(row.scores), torch.tensor(row.picks))]
    tensors += [row.cached for row in rows if row.cached is not None]
    tensors += [result for call in run.captured for result in call.results]
    numbers = [torch.tensor(leaf) for leaf in run.returned if type(leaf) is int and abs(leaf) < 2**63]
    return tensors + ([] if rows else numbers + [leaf for leaf in run.returned if isinstance(leaf, Tensor)])

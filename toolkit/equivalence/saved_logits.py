"""Compares two folders of `logits_<step>.pth` files, from any two programs."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor

from graphswitch.ops.runtime.tolerance import model_error, same_values

from .measures import centred, nan_as_inf, rms
from .result import Fault, Flip, ModeResult
from .verification import Verification


def compare_logits(
    expected: str | os.PathLike[str], actual: str | os.PathLike[str], dtype: torch.dtype | None = None
) -> Verification:
    """Judge the second folder's logits by the first's.

    A row is followed up to the first step at which its best token differs, since its inputs differ from then on.

    Args:
        dtype: the one that the model ran in, if it is coarser than the files'.
    """
    expected_files, actual_files = _files(Path(expected)), _files(Path(actual))
    result = ModeResult("identical bits", max_error=0.0, rms_error=0.0)
    max_allowed = 0.0
    is_followed: list[bool] | None = None  # for each row
    for step in sorted(actual_files.keys() | expected_files.keys()):
        if is_followed is not None and not any(is_followed):
            break
        if step not in actual_files or step not in expected_files:
            if not result.flips:
                _diverge(result, step, f"{expected if step in actual_files else actual} has no file for this step")
            break
        got, wanted = _load(actual_files[step]), _load(expected_files[step])
        if got.shape != wanted.shape:
            if not result.flips:
                _diverge(result, step, f"the shapes are {list(wanted.shape)} and {list(got.shape)}")
            break
        if is_followed is None or len(is_followed) != len(wanted):
            if result.flips:  # rows have left the batch, and there is no telling which
                break
            is_followed = [True] * len(wanted)
        relative_error = model_error({got.dtype, wanted.dtype, dtype or got.dtype})
        for row in range(len(wanted)):
            if is_followed[row]:
                allowed = relative_error * float(rms(wanted[row].nan_to_num(nan=0, posinf=0, neginf=0)))
                max_allowed = max(max_allowed, allowed)
                is_followed[row] = _compare_row(result, row, step, got[row].double(), wanted[row].double(), allowed)
    return Verification({"expected": ModeResult("baseline"), "actual": result}, max_allowed)


def _compare_row(result: ModeResult, row: int, step: int, actual: Tensor, expected: Tensor, allowed: float) -> bool:
    """Returns whether the row can be followed further."""
    if same_values(actual, expected):
        return True
    wrong = nan_as_inf((actual - expected).where(actual != expected, 0))  # equal infinities are no error
    error = float(rms(centred(wrong)))
    result.max_error = max(result.max_error or 0, float(wrong.abs().max()))
    result.rms_error = max(result.rms_error or 0, error)
    if error > allowed:
        _diverge(result, step, f"row {row} has an RMS error of {error:.3g}, where rounding accounts for {allowed:.3g}")
    elif result.fault is None:
        result.verdict = "within rounding"
    best, picked = int(expected.argmax()), int(actual.argmax())
    if best != picked:
        margin = float(expected[best] - expected[picked])
        near_tie = margin <= 2 * allowed
        result.flips.append(Flip(row, step, best, picked, margin, near_tie))
        if not near_tie:
            _diverge(result, step, f"row {row} picks token {picked}, which trails {best} by {margin:.3g}")
    return best == picked


def _diverge(result: ModeResult, step: int, detail: str) -> None:
    result.verdict = "diverged"
    result.fault = result.fault or Fault("unknown", detail, step=step)


def _files(folder: Path) -> dict[int, Path]:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; name one that holds logits_0.pth, logits_1.pth and so on")
    files: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        found = re.fullmatch(r"logits_([0-9]+)\.pth?", path.name, re.IGNORECASE)
        if found is None:
            continue
        step = int(found[1])
        if step in files:
            raise ValueError(f"{files[step]} and {path} are both step {step}; remove one")
        files[step] = path
    if not files:
        raise ValueError(f"{folder} has no files named like logits_0.pth")
    return files


def _load(path: Path) -> Tensor:
    """One file's logits, as [rows, vocab]."""
    try:
        logits = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # pickle, zip and the file system each have errors of their own
        raise ValueError(f"cannot read {path}; it must be one tensor, written by torch.save") from error
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.ndim == 0 or logits.numel() == 0:
        raise ValueError(f"{path} must hold a floating tensor of shape [rows, vocab]")
    return logits.detach().reshape(-1, logits.shape[-1])

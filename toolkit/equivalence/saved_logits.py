"""Compares two folders of `logits_<step>.pth` files, from any two programs."""

import math
import os
import re
from pathlib import Path

import torch
from torch import Tensor

from graphswitch.ops.runtime.tolerance import model_error, same_values

from .error_bound import centred, rms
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
    theirs, ours = _files(Path(expected)), _files(Path(actual))
    result = ModeResult("identical bits", 0.0, 0.0)
    most_allowed, followed = 0.0, None
    for step in sorted(ours.keys() | theirs.keys()):
        if followed is not None and not followed.any():
            break
        if step not in ours or step not in theirs:
            if not result.flips:
                _diverge(result, step, f"{expected if step in ours else actual} has no file for this step")
            break
        a, b = _load(ours[step]), _load(theirs[step])
        followed = torch.ones(len(b), dtype=torch.bool) if followed is None else followed
        if a.shape != b.shape or len(b) != len(followed):
            if not result.flips and a.shape != b.shape:
                _diverge(result, step, f"the shapes are {list(b.shape)} and {list(a.shape)}")
                break
            if result.flips:  # rows have left the batch, and there is no telling which
                break
            followed = torch.ones(len(b), dtype=torch.bool)
        share = model_error({a.dtype, b.dtype, dtype or a.dtype})
        for row in followed.nonzero()[:, 0].tolist():
            allowed = share * float(rms(b[row].nan_to_num(0, 0, 0)))
            most_allowed = max(most_allowed, allowed)
            followed[row] = _compare_row(result, row, step, a[row].double(), b[row].double(), allowed)
    return Verification({"expected": ModeResult("baseline"), "actual": result}, most_allowed)


def _compare_row(result: ModeResult, row: int, step: int, actual: Tensor, expected: Tensor, allowed: float) -> bool:
    """Returns whether the row can be followed further."""
    if same_values(actual, expected):
        return True
    wrong = (actual - expected).where(actual != expected, 0).nan_to_num(math.inf, math.inf, math.inf)
    result.max_error = max(result.max_error or 0, float(wrong.abs().max()))
    result.rms_error = max(result.rms_error or 0, error := float(rms(centred(wrong))))
    if error > allowed:
        _diverge(result, step, f"row {row} has an RMS error of {error:.3g}, where rounding accounts for {allowed:.3g}")
    elif result.fault is None:
        result.verdict = "within rounding"
    best, picked = int(expected.argmax()), int(actual.argmax())
    if best != picked:
        margin = float(expected[best] - expected[picked])
        result.flips.append(Flip(row, step, best, picked, margin, margin <= 2 * allowed))
        if not result.flips[-1].near_tie:
            _diverge(result, step, f"row {row} picks token {picked}, which trails {best} by {margin:.3g}")
    return best == picked


def _diverge(result: ModeResult, step: int, detail: str) -> None:
    result.verdict, result.fault = "diverged", result.fault or Fault("unknown", detail, step=step)


def _files(folder: Path) -> dict[int, Path]:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; name one that holds logits_0.pth, logits_1.pth and so on")
    files: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        found = re.fullmatch(r"logits_([0-9]+)\.pth?", path.name, re.IGNORECASE)
        if found and files.setdefault(int(found[1]), path) != path:
            raise ValueError(f"{files[int(found[1])]} and {path} are both step {int(found[1])}; remove one")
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

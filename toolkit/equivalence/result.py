"""What a comparison found."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Verdict = Literal["identical bits", "within rounding", "diverged", "fell back", "baseline"]
Cause = Literal["kernel", "capture", "compiler", "model", "error", "unknown"]

FORMAT = 1
"""The version of the JSON. Fields may be added within a version, but none is removed or changes its meaning."""


@dataclass
class Flip:
    """A token that a mode would have picked in place of the one that every mode was fed."""

    row: int  # counted through all of the function's `generate` calls
    step: int
    expected: int
    picked: int
    margin: float  # by how much, in logits, the one led the other
    near_tie: bool


@dataclass
class Fault:
    """The first thing that was wrong, given the same inputs."""

    cause: Cause
    detail: str
    op: str | None = None
    layer: int | None = None  # None before the first layer, after the last, and in a model of the user's own
    step: int | None = None
    script: str | None = None


@dataclass
class ModeResult:
    verdict: Verdict
    max_error: float | None = None  # of the logits, against float32's
    rms_error: float | None = None  # in the worst step
    flips: list[Flip] = field(default_factory=list)
    fault: Fault | None = None
    fallbacks: list[str] = field(default_factory=list)
    heat: list[list[float]] = field(default_factory=list)  # relative errors by step: each layer's, then the logits'
    texts: list[str] = field(default_factory=list)  # for each row, its picks


@dataclass
class Verification:
    """Prints as tables. It is true if it is `ok`."""

    modes: dict[str, ModeResult]
    allowed_rms_error: float | None = None

    @property
    def ok(self) -> bool:
        return all(mode.verdict not in ("diverged", "fell back") for mode in self.modes.values())

    def to_json(self) -> str:
        """Strict JSON: a number that is not finite is null."""
        return json.dumps(_finite({"format": FORMAT, "ok": self.ok} | asdict(self)), allow_nan=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        from .tables import render

        return render(self)

    __repr__ = __str__  # so that a failed `assert gs.verify(...)` says why


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value

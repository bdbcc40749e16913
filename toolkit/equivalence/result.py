"""What a comparison found in one mode."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["identical bits", "within rounding", "diverged", "fell back", "baseline"]
Cause = Literal["kernel", "capture", "compiler", "model", "error", "unknown"]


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

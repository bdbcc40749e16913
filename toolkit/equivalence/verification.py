"""The result of `gs.verify` and `gs.compare_logits`."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from .result import ModeResult
from .tables import render

FORMAT = 1
"""The version of the JSON. Fields may be added within a version, but none is removed or changes its meaning."""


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
        return render(self.modes, self.allowed_rms_error, self.ok)

    __repr__ = __str__  # so that a failed `assert gs.verify(...)` says why


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""When a step is captured, replayed or given up. The decoder, traced models and `gs.capture` all follow this.

A step is captured the first time that it runs, and again whenever its capture has gone stale. A problem in the step's
own code ends that at once. A problem that may pass, such as an error on one call's tokens, gets a few more attempts.
In `auto`, a step first runs op by op until it has lost about as much time as its capture will cost.
"""

from enum import Enum, auto

MAX_ATTEMPTS = 3
RUNS_TO_REPAY = 3
STEPS_TO_REPAY_A_TRACE = 100  # of a model that runs its own code
_MIN_STEPS = 16  # that a version of a model must run for its captures to have paid
_MAX_WASTED_VERSIONS = 6  # in a row
_SETTLING_STEPS = 128


class Action(Enum):
    REPLAY = auto()
    CAPTURE = auto()
    RUN = auto()  # op by op


class CapturePolicy:
    """The history of one step's captures.

    Attributes:
        problem: why the step is no longer captured, if so.
        failures: attempts since the last capture that could be replayed.
    """

    def __init__(self, runs_first: int = 0) -> None:
        self._runs_first = runs_first
        self.problem: str | None = None
        self.failures = 0

    def action(self, has_current_capture: bool) -> Action:
        if self.problem is not None:
            return Action.RUN
        if has_current_capture:
            return Action.REPLAY
        if self._runs_first > 0:
            self._runs_first -= 1
            return Action.RUN
        return Action.CAPTURE

    def note(self, problem: str | None, may_pass: bool = False) -> None:
        """Note how an attempt ended. With no problem, its capture can be replayed."""
        self.failures = 0 if problem is None else self.failures + 1
        if not may_pass or self.failures >= MAX_ATTEMPTS:
            self.problem = problem


class Backoff:
    """Stops capturing a model that keeps changing, until one version of it has lasted."""

    def __init__(self) -> None:
        self._wasted_versions = 0

    def steps_to_wait(self, steps_of_last_version: int | None) -> int:
        """Note a new version of the model. The last one's steps are None if it could not be captured at all."""
        if steps_of_last_version is not None:
            self._wasted_versions = self._wasted_versions + 1 if steps_of_last_version < _MIN_STEPS else 0
        return _SETTLING_STEPS if self._wasted_versions > _MAX_WASTED_VERSIONS else 0

"""Notices a write to the weights under a running request, whose answer would then be a mixture of two models'."""

import time

from graphswitch.models.protocol import Model

from .request_state import RequestState

_QUIET, _MAX_WAIT = 0.1, 10.0  # seconds


class WeightsChanged(RuntimeError):
    def __str__(self) -> str:
        return (
            "the model's weights were changed while this request ran; send it again, and change them between requests"
        )


class WeightWatch:
    """A model's marks are compared after each step, and all of its values before a request's result is given.

    What it reads of a model serves all requests until `forget`, so call that whenever a step runs or a request comes.
    """

    def __init__(self) -> None:
        self._marks: dict[Model, object] = {}
        self._values: dict[Model, bytes | None] = {}

    def forget(self) -> None:
        self._marks, self._values = {}, {}

    def has_changed(self, state: RequestState) -> bool:
        model = state.request.model
        if model not in self._marks:
            self._marks[model] = model.marks()
        return self._marks[model] != state.marks

    def check_values(self, state: RequestState) -> None:
        model = state.request.model
        if model not in self._values:
            self._values[model] = model.values()
        if self._values[model] != state.values:
            raise WeightsChanged

    def accept_changes(self, state: RequestState) -> None:
        """A request's own logits processors may write to the weights, as they may under `model.generate`."""
        if (marks := state.request.model.marks()) != state.marks:
            state.marks, state.values = marks, state.request.model.values()
            self.forget()


def settled_marks(model: Model) -> object:
    """Wait for the writer to finish, since a checkpoint is loaded one weight at a time."""
    deadline, marks = time.monotonic() + _MAX_WAIT, model.marks()
    while time.monotonic() < deadline:
        time.sleep(_QUIET)
        before, marks = marks, model.marks()
        if marks == before:
            return marks
    raise WeightsChanged

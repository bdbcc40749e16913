"""The caller's code that runs between a call's tokens, and whether it could write to the model."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from graphswitch.graphs.watch import MAX_PLACES, Watch
from graphswitch.models.internals import PreTrainedTokenizerBase
from graphswitch.models.parts import Decoder
from graphswitch.ops.runtime.trees import tensors_in


def users_callbacks(processors: Iterable[object], criteria: Iterable[object], streamer: object) -> list[object]:
    helpers = [*processors, *criteria] if streamer is None else [*processors, *criteria, streamer]
    return [helper for helper in helpers if not _is_transformers_own(helper)]


def can_reach_weights(callbacks: Sequence[object], decoder: Decoder) -> bool:
    """Whether their attributes, closures and globals lead to a module, or to anything that may share a weight's memory.

    A write through `.data` or NumPy leaves no quick sign. So tokens are computed ahead only of code that has no such
    way to the model.
    """
    if not callbacks:
        return False
    search = _Search(callbacks)
    if search.may_have_found_weights:
        return True
    reached = {tensor.untyped_storage().data_ptr() for tensor in search.tensors}
    return bool(reached) and any(weight.untyped_storage().data_ptr() in reached for weight in tensors_in(decoder))


class _Search(Watch):
    may_have_found_weights = False

    def _visit(self, value: Any) -> None:
        is_view = isinstance(value, np.ndarray) and not value.flags.owndata
        is_foreign = isinstance(value, Tensor) and not value.is_meta and type(value) is not Tensor
        if isinstance(value, nn.Module) or is_view or is_foreign or len(self._places) > MAX_PLACES // 2:
            self.may_have_found_weights = True
            self._pending.clear()
        elif not self.may_have_found_weights and not isinstance(value, PreTrainedTokenizerBase):
            super()._visit(value)


def _is_transformers_own(helper: object) -> bool:
    """Whether a processor, criterion or streamer is transformers', and calls nothing of the user's."""
    is_theirs = type(helper).__module__.startswith("transformers.") and not isinstance(helper, list)
    return is_theirs and not any(map(_is_function, getattr(helper, "__dict__", {}).values()))


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, PreTrainedTokenizerBase)

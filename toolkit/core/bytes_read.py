"""What a decode step reads, for the reports that set that against the memory's bandwidth."""

import math
from collections.abc import Collection

from graphswitch.ops.runtime.scope import active_scope

from .request import Request


def count_bytes_read(requests: Collection[Request], rows: int, share_of_weights: float = 1.0) -> None:
    """A drafter reads only a share of the weights' bytes. A step that has only prompts does not count."""
    scope = active_scope()
    if scope is None or not scope.timers or not any(request.is_decoding for request in requests):
        return
    model = next(iter(requests)).model
    total = share_of_weights * model.step_bytes.for_rows(rows)
    for layer in model.spec.layers:
        entry_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layer.entries(1, model.spec.dtype))
        for request in requests:
            if layer.group == "states":
                total += entry_bytes
            elif layer.window:
                total += entry_bytes * min(request.kv.computed, layer.window)
            else:
                total += entry_bytes * request.kv.computed
    for timer in scope.timers:
        timer.decoded_bytes += total
        timer.device = model.spec.device

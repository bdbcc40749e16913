"""`gs.warm_up`: pay for compiling and capturing before the first request does."""

from torch import nn

from graphswitch.core.sharing import core_of
from graphswitch.models.borrowing import load
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.report import Report

from . import scopes

MAX_ROWS, _MAX_TOKENS = 64, 1 << 20  # their buckets are about as many as a runner keeps


def warm_up(model: nn.Module, mode: str | None = None, *, max_batch_size: int = 1, max_length: int = 2048) -> Report:
    """Compile and capture all that `generate` will need, and size the cache. Returns the report of that work.

    Args:
        model: a loaded transformers model.
        mode: by default, the one that a scope opened here would have.
        max_batch_size: the most rows in a call.
        max_length: the most tokens in a row, prompt and output together.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"gs.warm_up takes a loaded model, not {type(model).__name__}")
    check_sizes(max_batch_size, max_length)
    with scopes.mode(mode) as scope:
        if scope.is_fast:
            try:
                loaded = load(model, scope.quantisation, afresh=True)
            except Unsupported as unsupported:
                scope.fall_back(f"only the built-in decoder can be warmed up, and {unsupported}")
            else:
                core_of(model, loaded.spec).warm_up(loaded, max_batch_size, max_length)
    return scope.report


def check_sizes(max_batch_size: object, max_length: object) -> None:
    for name, value, limit in (("max_batch_size", max_batch_size, MAX_ROWS), ("max_length", max_length, _MAX_TOKENS)):
        if type(value) is not int or not 1 <= value <= limit:
            raise ValueError(f"{name} must be an integer from 1 to {limit:,}, but is {value!r}")

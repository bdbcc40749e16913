"""Ways to change torch's state so that Ctrl-C cannot leave it changed.

Python delivers Ctrl-C between any two calls, even inside the `__enter__` or `__exit__` of one of torch's blocks.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from graphswitch.ops.runtime.torch_internals import InferenceMode


class _DeferringHandler:
    """A handler that notes one Ctrl-C, and leaves the next to the real handler."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler
        self.is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_pending:
            self.is_pending = False
            self.handler(number, frame)
        else:
            self.is_pending = True


@contextmanager
def holding_ctrl_c() -> Iterator[None]:
    """A Ctrl-C is delivered when the block ends. A second one is delivered at once, so that nothing can hang."""
    handler = signal.getsignal(signal.SIGINT)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or not callable(handler) or isinstance(handler, _DeferringHandler):
        yield
        return
    deferring = _DeferringHandler(handler)
    try:
        signal.signal(signal.SIGINT, deferring)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is deferring:
            signal.signal(signal.SIGINT, handler)
        if deferring.is_pending:
            signal.raise_signal(signal.SIGINT)


def outside_inference_mode() -> AbstractContextManager[None]:
    """As `torch.inference_mode(False)`, but entered and left in C++. Leaving it restores the gradient mode too."""
    return InferenceMode(False)

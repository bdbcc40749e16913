"""Holds Ctrl-C back during work that cannot be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def holding_ctrl_c() -> Iterator[None]:
    """A Ctrl-C is delivered when the block ends. A second one is delivered at once, so that nothing can hang."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    is_held = False

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal is_held
        is_held = True
        signal.signal(signal.SIGINT, handler)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, handler)
        if is_held:
            signal.raise_signal(signal.SIGINT)

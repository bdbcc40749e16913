"""The thread that steps an engine. It lives only while there are requests, so an idle engine holds none."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Sequence
from weakref import WeakSet

import torch

from .dispatcher import Dispatcher, Reading, Stats, Way
from .ticket import Ticket


class Worker:
    def __init__(self, dispatcher: Dispatcher, way: Way) -> None:
        self.dispatcher, self.way = dispatcher, way
        self.arrivals: list[tuple[Ticket, Reading]] = []
        self.cancelled: deque[int] = deque()  # takes no lock, because the garbage collector adds to it
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._is_closed = self._drops_all = False
        _workers.add(self)

    @property
    def stats(self) -> Stats:
        stats = self.dispatcher.stats
        return stats._replace(waiting=stats.waiting + len(self.arrivals))

    def submit(self, tickets: Sequence[Ticket], reading: Reading) -> None:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("this engine is closed; make a new one")
            self.arrivals += [(ticket, reading) for ticket in tickets]
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="graphswitch engine", daemon=True)
                self._thread.start()

    def cancel(self, id_: int) -> None:
        self.cancelled.append(id_)

    def close(self, wait: bool = False) -> None:
        with self._lock:
            self._is_closed, self._drops_all, thread = True, self._drops_all or not wait, self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    @torch.no_grad()
    def _run(self) -> None:
        while self._has_work():
            if self.dispatcher.tickets:
                self.dispatcher.step(self.way)

    def _has_work(self) -> bool:
        cancelled = [self.cancelled.popleft() for _ in range(len(self.cancelled))]
        with self._lock:
            arrivals, self.arrivals = self.arrivals, []
            if not arrivals and not self.dispatcher.tickets:
                self._thread = None
                return False
        # Cancellations come first, since the model is read afresh only if that leaves the engine empty.
        for id_ in (*cancelled, *self.cancelled.copy()):
            self.dispatcher.cancel(id_)
        for arrival in arrivals:
            self.dispatcher.add(*arrival)
        for id_ in list(self.dispatcher.tickets) if self._drops_all else cancelled:
            self.dispatcher.cancel(id_)
        return True


_workers: WeakSet[Worker] = WeakSet()
os.register_at_fork(after_in_child=_workers.clear)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside a kernel when Python ends would abort the process."""
    for worker in list(_workers):
        worker.close()

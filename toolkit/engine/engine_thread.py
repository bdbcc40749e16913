"""The thread that steps an engine. It lives only while there are requests, so an idle engine holds none."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from weakref import WeakSet

import torch

from graphswitch.eager.cpu import release_threads
from graphswitch.ops.runtime.report import Report

from .client import EngineClient, Models
from .config import ModeConfig
from .delivery.job import Job
from .delivery.results import Stats
from .request_state import RequestState

MAX_STEP_SECONDS = 120.0  # after which an engine counts as stuck


class EngineThread:
    """The backend of an engine that has no other ranks."""

    def __init__(self, client: EngineClient, mode: ModeConfig) -> None:
        self.client, self.mode_config = client, mode
        self.arrivals: list[tuple[Sequence[RequestState], Models]] = []
        self._tasks: list[Callable[[], None]] = []
        self.cancelled: deque[int] = deque()  # takes no lock, because the garbage collector adds to it
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._is_closed = self._drops_all = False
        self._jobs: WeakSet[Job] = WeakSet()  # that it has taken from `arrivals`
        self._last_turn = time.monotonic()
        _threads.add(self)

    @property
    def stats(self) -> Stats:
        stats = self.client.stats
        return stats._replace(waiting=stats.waiting + sum(len(states) for states, _ in self.arrivals))

    @property
    def problem(self) -> str | None:
        """Why a request would get no answer now, if so."""
        if self._thread is not None and time.monotonic() - self._last_turn > MAX_STEP_SECONDS:
            return f"the engine has finished no step for {MAX_STEP_SECONDS:g} seconds"
        return None

    def submit(self, states: Sequence[RequestState], models: Models) -> None:
        with self._lock:
            self._wake()
            if states:
                self.arrivals.append((states, models))

    def warm_up(self, models: Models, max_rows: int, longest: int, report: Report) -> None:
        done: Future[None] = Future()

        def task() -> None:
            try:
                self.client.warm_up(models, self.mode_config, max_rows, longest, report)
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        with self._lock:
            self._wake()
            self._tasks.append(task)
        release_threads()
        done.result()

    def cancel(self, id_: int) -> None:
        self.cancelled.append(id_)

    def close(self, wait: bool = False) -> None:
        with self._lock:
            self._is_closed, self._drops_all, thread = True, self._drops_all or not wait, self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _wake(self) -> None:
        if self._is_closed:
            raise RuntimeError("this engine is closed; make a new one")
        if self._thread is None or not self._thread.is_alive():
            self._last_turn = time.monotonic()
            thread = threading.Thread(target=self._run, name="graphswitch engine", daemon=True)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():  # its starter was interrupted
                return
        while True:
            try:
                torch.set_grad_enabled(False)
                while self._has_work():
                    if self.client.states:
                        self.client.step(self.mode_config)
                return
            except BaseException as error:  # such as a lack of memory while a result is handed over
                while not self._has_told_all(error):
                    time.sleep(0.1)

    def _has_told_all(self, error: BaseException) -> bool:
        """Fail the requests that it has taken, since nobody else would tell their callers."""
        with suppress(MemoryError):
            self.client.abandon([job for job in self._jobs if not job.done()], error)
            return True
        return False

    def _has_work(self) -> bool:
        self._last_turn = time.monotonic()
        cancelled = [self.cancelled.popleft() for _ in range(len(self.cancelled))]
        with self._lock:
            for states, _ in self.arrivals:
                self._jobs.update(state.job for state in states)
            arrivals, self.arrivals, tasks, self._tasks = self.arrivals, [], self._tasks, []
            if not arrivals and not tasks and not self.client.states:
                self._thread = None
                return False
        for task in tasks:
            task()
        # Cancellations come first, since a model of another dtype is taken only if that leaves the engine empty.
        for id_ in (*cancelled, *self.cancelled.copy()):
            self.client.cancel(id_)
        for states, models in arrivals:
            self.client.add(states, models, self.mode_config)
        if self._drops_all:
            cancelled = list(self.client.states)
        for id_ in cancelled:
            self.client.cancel(id_)
        return True


_threads: WeakSet[EngineThread] = WeakSet()
os.register_at_fork(after_in_child=_threads.clear)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside a kernel when Python ends would abort the process."""
    for thread in list(_threads):
        thread.close()

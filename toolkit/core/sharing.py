"""Each borrowed model has one core. Of the threads that generate on it, one runs the steps for all."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from torch import nn

from graphswitch.eager.cpu import release_threads
from graphswitch.graphs import idle
from graphswitch.models.protocol import ModelSpec
from graphswitch.models.side_table import kept_for

from .core import EngineCore
from .kv.kv_cache import KVCache
from .request import Request

_PATIENCE = 0.02  # seconds, after which a leader that is busy in its caller's code is replaced
_LINGER = 0.005  # seconds that a step waits for other callers' code, so that they need not miss it
T = TypeVar("T")


class SharedCore(EngineCore):
    """A core with no thread of its own, and the calls that wait for it.

    Attributes:
        leader: the thread that steps. It stays the same while it can, since each thread has its own OpenMP team.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(KVCache(spec))
        self.clients: dict[CoreClient, None] = {}
        self.leader: int | None = None
        idle.register(self)
        idle.trim()


def core_of(model: nn.Module, spec: ModelSpec, role: str = "target") -> SharedCore:
    """The core is freed with the model, or when the model's dtype, device or shape has changed."""
    return kept_for(model, ("core", role), lambda: SharedCore(spec), lambda core: core.cache.suits(spec))


class CoreClient:
    """One call's requests in a shared core. They pause whenever the caller's own code is to run."""

    def __init__(self, core: SharedCore, requests: Sequence[Request]) -> None:
        self.core, self.requests = core, requests
        self._thread = threading.get_ident()
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._is_waiting = self._has_followed = False
        self._callback_was_fast = True  # its caller's code was quick the last time
        self._woken = 0.0  # when its requests last paused

    def run_until_paused(self, lengths: Sequence[int], first: Callable[[], None] | None = None) -> None:
        """Run each request until it has at least that many tokens, or ends, or needs its logits processed.

        `first` runs in the core's turn before any of that, and adds the requests.
        """
        self._callback_was_fast = not self._woken or time.perf_counter() - self._woken < _LINGER
        self.core.clients[self] = None
        for request, length in zip(self.requests, lengths, strict=True):
            request.pause_at = length
        self._is_waiting = True
        if first is not None:
            self.core.in_turn(first)
        if self.core.leader not in (None, self._thread):
            self._signal(waiting_too=False)
        while self._is_waiting:
            if self._may_lead():
                self._lead()
            else:
                self._follow()
        if not self._callback_was_fast and len(self.core.clients) > 1:  # the others would wait for this caller's code
            self._resign()
        for request in self.requests:
            if request.error is not None:
                raise request.error

    def closing(self, work: Callable[[], T]) -> T:
        """Run the call's work, and then take its requests out, whatever happens."""
        try:
            try:
                return work()
            finally:
                self.close()
        except BaseException:  # Ctrl-C may have come in the middle of that close
            self.close()
            raise

    def close(self) -> None:
        """It may be called again, if it was interrupted."""
        core = self.core
        core.clients.pop(self, None)
        core.abort(self.requests)
        if core.clients:
            core.in_turn(self._release_ready)
        self._resign()

    def _resign(self) -> None:
        if self.core.leader == self._thread:
            self.core.leader = None
        if self.core.clients:
            self._signal(waiting_too=self.core.leader is None)
            release_threads()

    def _may_lead(self) -> bool:
        if self.core.leader is None:
            self.core.leader = self._thread
        return self.core.leader == self._thread

    def _lead(self) -> None:
        self._has_followed = False
        for other in list(self.core.clients):
            if other._thread != self._thread:
                self._linger_for(other)
        self.core.in_turn(self._step)

    def _linger_for(self, other: "CoreClient") -> None:
        """Give another call's callback a moment to return, if it was quick the last time."""
        while not other._is_waiting and other._callback_was_fast and other in self.core.clients:
            if (left := other._woken + _LINGER - time.perf_counter()) <= 0:
                return
            with suppress(Empty):
                self._signals.get(timeout=left)

    def _step(self) -> None:
        self._release_ready()
        if self._is_waiting:
            self.core.step()
            self._release_ready()

    def _follow(self) -> None:
        if not self._has_followed:
            self._has_followed = True
            release_threads()
        try:
            self._signals.get(timeout=_PATIENCE)
        except Empty:
            leaders = [other for other in list(self.core.clients) if other._thread == self.core.leader]
            if not any(other._is_waiting or time.perf_counter() < other._woken + _PATIENCE for other in leaders):
                self.core.leader = None

    def _release_ready(self) -> None:
        """Between steps, wake each call whose requests have all paused, or one of whose requests has failed."""
        for client in list(self.core.clients):
            if client._is_waiting and client._is_ready():
                client._woken, client._is_waiting = time.perf_counter(), False
                if client is not self:
                    client._signals.put(None)

    def _is_ready(self) -> bool:
        has_failed = any(request.error for request in self.requests)
        return has_failed or not any(request.is_runnable for request in self.requests)

    def _signal(self, waiting_too: bool) -> None:
        """Tell the leader to look again, or every call that waits."""
        for other in list(self.core.clients):
            if other is not self and other._is_waiting and (waiting_too or other._thread == self.core.leader):
                other._signals.put(None)

"""Each borrowed model has one core. Of the threads that generate on it, one runs the steps for all."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from weakref import WeakKeyDictionary

from torch import nn

from graphswitch.eager.cpu import release_threads
from graphswitch.graphs import idle
from graphswitch.models.parts import Decoder

from .core import EngineCore
from .kv.kv_cache import KVCache
from .request import Request

_PATIENCE = 0.02  # seconds, after which a leader that is busy in its caller's code is replaced
_LINGER = 0.005  # seconds that a step waits for other callers' code, so that they need not miss it


class SharedCore(EngineCore):
    """A core with no thread of its own, and the calls that wait for it.

    Attributes:
        leader: the thread that steps. It stays the same while it can, since each thread has its own OpenMP team.
    """

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(KVCache(decoder))
        self.clients: dict[CoreClient, None] = {}
        self.leader: int | None = None
        idle.register(self)
        idle.trim()


_cores: WeakKeyDictionary[nn.Module, dict[str, SharedCore]] = WeakKeyDictionary()
_finding = threading.RLock()


def _forget_other_threads() -> None:
    global _finding
    _cores.clear()
    _finding = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)


def core_of(model: nn.Module, decoder: Decoder, role: str = "target") -> SharedCore:
    """It is kept off the model, and freed with it, or when its dtype, device or shape has changed."""
    with _finding:
        cores = _cores.setdefault(model, {})
        if role not in cores or not cores[role].cache.suits(decoder):
            cores.pop(role, None)
            cores[role] = SharedCore(decoder)
        return cores[role]


class CoreClient:
    """One call's requests in a shared core. They pause whenever the caller's own code is to run."""

    def __init__(self, core: SharedCore, requests: Sequence[Request]) -> None:
        self.core, self.requests = core, requests
        self._thread = threading.get_ident()
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._is_waiting = self._has_followed = False
        self._callback_was_fast = True  # its caller's code was quick the last time
        self._woken = 0.0

    def run_until_paused(self, ahead: int, first: Callable[[], None] | None = None) -> None:
        """Give each request that many more tokens, or until it ends or needs its logits processed.

        `first` runs in the core's turn before any of that, and adds the requests.
        """
        self._callback_was_fast = not self._woken or time.perf_counter() - self._woken < _LINGER
        self.core.clients[self] = None
        for request in self.requests:
            request.pause_at = len(request.tokens) + ahead
        self._is_waiting = True
        if first is not None:
            self.core.in_turn(first)
        if self.core.leader not in (None, self._thread):
            self._signal(waiting_too=False)
        while self._is_waiting:
            self._lead() if self._may_lead() else self._follow()
        if not self._callback_was_fast and len(self.core.clients) > 1:  # the others would wait for this caller's code
            self._resign()
        for request in self.requests:
            if request.error is not None:
                raise request.error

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
            while not other._is_waiting and other._callback_was_fast and other._thread != self._thread:
                if other not in self.core.clients or (left := other._woken + _LINGER - time.perf_counter()) <= 0:
                    break
                with suppress(Empty):
                    self._signals.get(timeout=left)
        self.core.in_turn(self._step)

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
        """Between steps: wake the calls whose requests have all paused, or one of which has failed."""
        for client in list(self.core.clients):
            requests = client.requests
            if client._is_waiting and (not any(r.is_runnable for r in requests) or any(r.error for r in requests)):
                client._woken, client._is_waiting = time.perf_counter(), False
                if client is not self:
                    client._signals.put(None)

    def _signal(self, waiting_too: bool) -> None:
        """Tell the leader to look again, or every call that waits."""
        for other in list(self.core.clients):
            if other is not self and other._is_waiting and (waiting_too or other._thread == self.core.leader):
                other._signals.put(None)

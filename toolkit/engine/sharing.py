"""Threads that generate on one model share its steps. One of them runs those for all, and the others wait."""

import os
import threading
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from weakref import WeakValueDictionary

from graphswitch.eager.cpu import release_threads
from graphswitch.graphs.identity import describe, placement
from graphswitch.models.parts import Decoder
from graphswitch.ops import Finish
from graphswitch.ops.scope import Scope

from .loop import Loop
from .request import FOREVER, Request
from .resources import Resources

_PATIENCE = 0.05  # seconds, after which a leader that is busy in its caller's code is replaced


class _Table:
    """The loop that calls with one model and mode share. Each call has a seat, and the leader's thread steps."""

    def __init__(self, decoder: Decoder, resources: Resources) -> None:
        self.loop = Loop(decoder, *resources)
        self.lock = threading.Lock()
        self.seats: list[Seat] = []
        self.leader: Seat | None = None
        self.is_stepping = False

    def settle(self) -> None:
        """Between steps, under the lock: make the loop's requests those of the seats."""
        wanted = {request: None for seat in self.seats for request in seat.requests if not request.finish}
        for request in [request for request in self.loop.running if request not in wanted]:
            self.loop.remove(request)
        if len(self.loop.running) < len(wanted):
            running = set(self.loop.running)
            for request in wanted:
                if request not in running:
                    self.loop.submit(request)
        if not self.seats:
            self.loop.close()


_tables: WeakValueDictionary[Hashable, _Table] = WeakValueDictionary()
_finding = threading.Lock()


def _forget_other_threads() -> None:
    global _finding
    _tables.clear()
    _finding = threading.Lock()


os.register_at_fork(after_in_child=_forget_other_threads)


class Seat:
    """One call's place in a shared loop. Its requests may run ahead of what it has asked for.

    Attributes:
        steps: how many tokens its unfinished requests have.
    """

    def __init__(self, decoder: Decoder, resources: Resources, scope: Scope, requests: Sequence[Request]) -> None:
        self.requests, self.steps = requests, 0
        self._scope, self._wanted, self._has_waited = scope, 0, False
        key = resources, scope.mode, scope.strict, scope.invariant, describe(decoder, placement)
        with _finding:
            self._table = _tables.get(key) or _tables.setdefault(key, _Table(decoder, resources))
        self._turn = threading.Condition(self._table.lock)
        with self._table.lock:
            self._table.seats.append(self)

    def wait_for(self, steps: int = FOREVER) -> None:
        """Block until its requests have that many new tokens, or have all finished. It may run the steps itself."""
        table, self._wanted = self._table, steps
        try:
            while self._must_step():
                self._step()
        except BaseException:
            with table.lock:
                if table.leader is self and table.is_stepping:
                    table.is_stepping = False
            raise

    def close(self) -> None:
        table = self._table
        with table.lock:
            table.seats.remove(self)
            if not table.is_stepping:
                table.settle()
            if table.leader is self:
                table.leader = None
                for seat in table.seats:
                    seat._turn.notify()
            leaves_others = bool(table.seats)
        if leaves_others:
            release_threads()

    def _must_step(self) -> bool:
        """Wait until this seat has what it wants, or is the leader and has to run the next step."""
        table = self._table
        with table.lock:
            while self.steps < self._wanted:
                if table.leader in (None, self):
                    table.leader, table.is_stepping = self, True
                    table.settle()
                    return True
                if not self._has_waited:
                    self._has_waited = True
                    release_threads()
                if not self._turn.wait(_PATIENCE) and not table.is_stepping:
                    table.leader = None
            return False

    def _step(self) -> None:
        table, scope = self._table, self._scope
        lengths = {request: len(request.tokens) for request in table.loop.running}
        others = [report for seat in table.seats if seat is not self for report in seat._scope.reports]
        try:
            with scope.inner(scope.mode, scope.interceptor) if others else nullcontext(scope) as shared:
                if others:
                    shared.report_to([*others, scope.reports[-1]])
                table.loop.advance()
        except BaseException:  # this caller's alone, even Ctrl-C: the others compute their tokens again
            table.loop.close()
            for request, length in lengths.items():
                request.tokens[length:], request.computed, request.finish = [], 0, Finish.RUNNING
            raise
        with table.lock:
            table.is_stepping = False
            for seat in table.seats:
                if any(request in lengths for request in seat.requests):
                    seat.steps = FOREVER if all(request.finish for request in seat.requests) else seat.steps + 1
                    if seat is not self and seat.steps >= seat._wanted:
                        seat._turn.notify()

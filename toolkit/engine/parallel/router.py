"""Rank 0's side of a parallel engine: it shares the requests out among the groups, and hands back what they make."""

import atexit
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue

from graphswitch.eager.collectives import RankFailure
from graphswitch.engine.client import Models
from graphswitch.engine.delivery.results import Piece, Result, Stats
from graphswitch.engine.request_state import RequestState, error_piece
from graphswitch.ops.runtime.report import Report

from .channel import Channel
from .ranks import GRACE_PERIOD
from .replica import WARM_UP_ID, Cancel, Order, Replica, ReplicaOutput, Start, Stop, WarmUp, started


@dataclass
class _Group:
    ranks: range
    outbox: SimpleQueue[list[Order]]
    stats: Stats
    requests: set[int] = field(default_factory=set)
    orders: list[Order] = field(default_factory=list)  # not sent yet
    warm_ups: int = 0
    last_heard: float = field(default_factory=time.monotonic)


class Router:
    """Rank 0's backend, in place of an `EngineThread`. One thread owns its state, and the others post calls to that.

    A group is given no more than it can run at once, so that the rest go to whichever has room first.
    """

    def __init__(self, replica: Replica, max_each: int, send: Callable[[Piece], None] | None) -> None:
        self.mode_config = self._sent_mode = replica.mode_config
        self._replica, self._ranks, self._max_each, self._send = replica, replica.ranks, max_each, send
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()  # the garbage collector may add to it
        self._states: dict[int, RequestState] = {}
        self._backlog: OrderedDict[int, RequestState] = OrderedDict()
        self._lock = threading.Lock()
        self._is_closed = self._is_draining = False
        self._warm_ups = 0
        self._problem: str | None = None
        self._groups = [
            _Group(range(at, at + self._ranks.degree), SimpleQueue() if at else replica.inbox, replica.client.stats)
            for at in self._ranks.leaders
        ]
        for group in self._groups:
            group.orders.append(self.mode_config)
        self._helpers = [replica.start(partial(self._post, self._hear, self._groups[0]))]
        for group in self._groups[1:]:
            # gloo closes every connection when one times out, so the clock in `_check_silence` must come first.
            channel = self._ranks.channel_to(group.ranks[0], 2 * self._ranks.timeout + GRACE_PERIOD)
            self._helpers += [started("link", each, group, channel) for each in (self._speak, self._listen)]
        self._thread = started("router", self._run)
        atexit.register(self.close)

    @property
    def stats(self) -> Stats:
        total = Stats(*map(sum, zip(*(group.stats for group in self._groups), strict=True)))
        return total._replace(waiting=max(len(self._states) - total.running, 0))

    @property
    def problem(self) -> str | None:
        """Why a request would get no answer now, if so."""
        return self._problem

    def submit(self, states: Sequence[RequestState], models: Models) -> None:
        with self._lock:
            self._check_open()
            self._states |= {state.job.id: state for state in states}
            self._post(self._backlog.update, [(state.job.id, state) for state in states])

    def warm_up(self, models: Models, max_rows: int, longest: int, report: Report) -> None:
        """Returns once every group has warmed up."""
        with self._lock:
            self._check_open()
            wanted = self._warm_ups = self._warm_ups + 1
            self._replica.reports[WARM_UP_ID] = (report,)
            self._post(self._order_all, WarmUp(max_rows, longest))
        while any(group.warm_ups < wanted for group in self._groups):
            self._thread.join(0.02)
            self._check_open()

    def cancel(self, id_: int) -> None:
        self._post(self._cancel, id_)

    def close(self, wait: bool = False) -> None:
        with self._lock:
            is_first, self._is_closed = not self._is_closed, True
            self._post(self._drain, wait)
        self._thread.join()
        if is_first:
            atexit.unregister(self.close)
            self._ranks.shut_down(self._helpers, self._problem is None, self._replica.free)

    def _check_open(self) -> None:
        if self._problem is not None:
            raise RankFailure(self._problem)
        if self._is_closed:
            raise RuntimeError("this engine is closed; make a new one")

    def _order_all(self, *orders: Order) -> None:
        """Queue the orders for every group. If the mode has changed, that goes first."""
        if (mode := self.mode_config) != self._sent_mode:
            self._sent_mode, orders = mode, (mode, *orders)
        for group in self._groups:
            group.orders += orders

    def _post(self, function: Callable[..., None], *args: object) -> None:
        self._calls.put(partial(function, *args))

    def _run(self) -> None:
        problem = None
        try:
            while self._states or not self._is_draining:
                with suppress(Empty):
                    self._calls.get(timeout=self._ranks.heartbeat)()
                for _ in range(self._calls.qsize()):
                    self._calls.get()()
                self._check_silence()
                self._hand_out()
        except BaseException as error:  # nobody else would tell the callers
            problem = str(error) if isinstance(error, RankFailure) else f"rank 0 has failed ({error!r})"
        with self._lock:
            self._problem = problem
        for group in self._groups:
            group.outbox.put([Stop(problem)])
        for id_ in list(self._states):
            self._deliver(id_, None, RankFailure(problem))

    def _hand_out(self) -> None:
        self._order_all()
        while self._backlog:
            group = min(self._groups, key=lambda group: len(group.requests))
            if len(group.requests) >= self._max_each:
                break
            id_, state = self._backlog.popitem(last=False)
            if group is self._groups[0]:
                self._replica.reports[id_] = state.reports
            group.requests.add(id_)
            group.orders.append(Start(id_, state.request, state.params, state.on_logits is not None))
        for group in self._groups:
            if group.orders:
                group.outbox.put(group.orders)
                group.orders = []

    def _cancel(self, id_: int) -> None:
        if (state := self._backlog.pop(id_, None)) is not None:
            self._deliver(id_, state.last_piece("cancelled"), state.result("cancelled"))
        for group in self._groups:
            if id_ in group.requests:
                group.orders.append(Cancel(id_))

    def _drain(self, wait: bool) -> None:
        self._is_draining = True
        if not wait:
            for id_ in list(self._states):
                self._cancel(id_)

    def _hear(self, group: _Group, output: ReplicaOutput) -> None:
        group.stats, group.warm_ups, group.last_heard = output.stats, output.warm_ups, time.monotonic()
        for id_, logits in output.logits:
            if (on_logits := self._states[id_].on_logits) is not None:
                on_logits(logits)
        for id_, piece, outcome in output.deliveries:
            if outcome is not None:
                group.requests.remove(id_)
            self._deliver(id_, piece, outcome)
        if output.end is not None:
            raise RankFailure(output.end.problem)

    def _deliver(self, id_: int, piece: Piece | None, outcome: Result | BaseException | None) -> None:
        job = (self._states[id_] if outcome is None else self._states.pop(id_)).job
        if isinstance(outcome, Result) and outcome.hidden_states is not None:
            outcome = replace(outcome, hidden_states=outcome.hidden_states.to(self._ranks.device))
        told = error_piece(id_, outcome) if isinstance(outcome, BaseException) else piece
        if self._send is not None and told is not None:
            self._send(told)
        job._deliver(piece, outcome)

    def _check_silence(self) -> None:
        """A leader is given time to say first which of its followers it has lost."""
        for group in self._groups:
            if time.monotonic() - group.last_heard > self._ranks.timeout + 3 * self._ranks.heartbeat:
                first, last = group.ranks[0], group.ranks[-1]
                who = f"rank {first}" if first == last else f"one of ranks {first} to {last}"
                raise RankFailure(f"{who} has not answered within rank_timeout")

    def _speak(self, group: _Group, channel: Channel) -> None:
        orders: list[Order] = []
        with suppress(RankFailure):  # `_listen` learns of it too
            while not (orders and isinstance(orders[-1], Stop)):
                orders = []
                with suppress(Empty):
                    orders = group.outbox.get(timeout=self._ranks.heartbeat)
                channel.send(orders)

    def _listen(self, group: _Group, channel: Channel) -> None:
        end = None
        while end is None:
            try:
                output = channel.receive()
            except RankFailure as error:
                output = ReplicaOutput([], [], group.stats, Stop(str(error)))
            self._post(self._hear, group, output)
            end = output.end

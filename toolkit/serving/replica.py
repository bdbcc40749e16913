"""One rank's part in its group's copy of the model.

Each rank of a group has a dispatcher of its own. They schedule alike because the leader alone hears from the router,
and before every step tells the others what it has heard. Only the leader makes text and results.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphswitch.eager.collectives import RankFailure
from graphswitch.engine.request import Request
from graphswitch.ops.report import Report
from graphswitch.ops.scope import FallbackError
from graphswitch.parallel.ranks import Ranks

from .dispatcher import Dispatcher, Reading, Stats, Way
from .job import Job
from .params import SamplingParams
from .results import Piece, Result
from .ticket import Ticket


class Start(NamedTuple):
    id: int
    request: Request
    params: SamplingParams
    wants_logits: bool


class Cancel(NamedTuple):
    id: int


class Stop(NamedTuple):
    problem: str | None = None


Order = Start | Cancel | Way | Stop
Delivery = tuple[int, Piece | None, Result | BaseException | None]


class News(NamedTuple):
    """What a leader tells the router after each step, and at each heartbeat while it is idle."""

    logits: list[tuple[int, Tensor]]
    deliveries: list[Delivery]
    stats: Stats
    end: Stop | None = None


class _Relay(Job):
    """Stands for a job that rank 0 has."""

    def __init__(self, id_: int, deliveries: list[Delivery]) -> None:
        self.id, self._deliveries = id_, deliveries

    def _deliver(self, piece: Piece | None, outcome: Result | BaseException | None) -> None:
        self._deliveries.append((self.id, piece, outcome))


class Replica:
    """Steps one dispatcher on a thread of its own.

    Attributes:
        inbox: a leader's orders.
        reports: by request id, those in which its steps count.
        problem: why it has stopped, unless it was told to.
    """

    def __init__(self, ranks: Ranks, dispatcher: Dispatcher, reading: Reading, tokenizer: Any, way: Way) -> None:
        self.ranks, self.dispatcher, self.way = ranks, dispatcher, way
        self.inbox: SimpleQueue[list[Order]] = SimpleQueue()
        self.reports: dict[int, tuple[Report, ...]] = {}
        self.problem: str | None = None
        self.last_step = time.monotonic()
        self._reading, self._tokenizer = reading, tokenizer
        self._mates = ranks.channels_in_group()
        self._logits: list[tuple[int, Tensor]] = []
        self._deliveries: list[Delivery] = []
        self._stop: Stop | None = None

    def start(self, tell: Callable[[News], None] | None) -> threading.Thread:
        """A follower has nobody to tell."""
        return started("engine", self._run, tell)

    def abandon(self, problem: str) -> None:
        """Stop after this step, without a word to the group."""
        self._stop = self._stop or Stop(problem)

    def free(self) -> None:
        """Recordings hold the group's collectives, so they go first."""
        self.dispatcher.free()
        del self._reading
        self.ranks.close()

    @torch.no_grad()
    def _run(self, tell: Callable[[News], None] | None) -> None:
        try:
            if self.ranks.device.type == "cuda":
                torch.cuda.set_device(self.ranks.device)
            self._follow() if tell is None else self._lead(tell)
        except RankFailure as error:
            self._stop = Stop(str(error))
        except BaseException as error:
            self._stop = Stop(f"rank {self.ranks.rank} has failed ({type(error).__name__}: {error})")
        self.problem = self._stop and self._stop.problem
        if tell is not None:
            with suppress(RankFailure):
                tell(News([], [], self.dispatcher.stats, self._stop))

    def _lead(self, tell: Callable[[News], None]) -> None:
        ended: list[Order] = []  # by a stop string or an error, of which the followers know nothing
        while self._stop is None:
            orders = [*ended, *self._next_orders()]
            self._obey(orders)
            for follower in self._mates:
                follower.send((orders, self._state()))
            self._step()
            ended = [Cancel(id_) for id_, _, outcome in self._deliveries if outcome is not None]
            tell(News(self._logits.copy(), self._deliveries.copy(), self.dispatcher.stats))
            self._logits.clear()
            self._deliveries.clear()

    def _follow(self) -> None:
        while self._stop is None:
            orders, state = self._mates[0].receive()
            self._obey(orders)
            if state != self._state():
                raise RuntimeError("its requests have other tokens than its leader's; use like machines in a group")
            self._step()
            self._deliveries.clear()

    def _next_orders(self) -> list[Order]:
        orders: list[Order] = []
        with suppress(Empty):
            orders += self.inbox.get(not self.dispatcher.tickets, self.ranks.heartbeat)
            while True:
                orders += self.inbox.get_nowait()
        return orders

    def _obey(self, orders: list[Order]) -> None:
        for order in orders:
            if isinstance(order, Start):
                self.dispatcher.add(self._ticket(order), self._reading)
            elif isinstance(order, Cancel):
                self.dispatcher.cancel(order.id)
            elif isinstance(order, Way):
                self.way = order
            else:
                self._stop = order

    def _ticket(self, order: Start) -> Ticket:
        job = _Relay(order.id, self._deliveries)
        if self.ranks.place.rank:
            return Ticket(job, order.request, SamplingParams(), None)
        ticket = Ticket(job, order.request, order.params, self._tokenizer)
        ticket.reports = self.reports.pop(order.id, ())
        ticket.on_logits = partial(self._keep_logits, order.id) if order.wants_logits else None
        return ticket

    def _keep_logits(self, id_: int, logits: Tensor) -> None:
        self._logits.append((id_, logits.to("cpu", copy=True)))

    def _state(self) -> int:
        tickets = self.dispatcher.tickets.items()
        return hash(tuple((id_, len(each.request.tokens), each.request.tokens[-1]) for id_, each in tickets))

    def _step(self) -> None:
        """In a group, a step that fails or starts again on one rank leaves the others in the middle of theirs."""
        if self.dispatcher.tickets and self._stop is None:
            compiles_together = bool(self._mates) and self.way.mode == "graph"
            error = self.dispatcher.step(self.way._replace(strict=True) if compiles_together else self.way)
            if isinstance(error, FallbackError) and not self.way.strict:
                reason = str(error).partition(": ")[2].partition("; it runs")[0]
                error = FallbackError(f"{reason}; a tensor-parallel group cannot fall back, so use replay")
            if error is not None and self._mates:
                raise error
        self.last_step = time.monotonic()


def started(role: str, function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=f"graphswitch {role}", daemon=True)
    thread.start()
    return thread

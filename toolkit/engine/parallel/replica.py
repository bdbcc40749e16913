"""One rank's part in its group's copy of the model.

Each rank of a group has a client of its own. They schedule alike because the leader alone hears from the router,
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

from graphswitch.core.request import Request
from graphswitch.eager.collectives import RankFailure
from graphswitch.engine.client import EngineClient, Models
from graphswitch.engine.config import ModeConfig
from graphswitch.engine.delivery.job import Job
from graphswitch.engine.delivery.results import Piece, Result, Stats
from graphswitch.engine.params import SamplingParams
from graphswitch.engine.request_state import RequestState
from graphswitch.ops.runtime.report import Report
from graphswitch.ops.runtime.scope import FallbackError

from .ranks import Ranks

WARM_UP_ID = -1  # under which a warm-up's report is found


class Start(NamedTuple):
    id: int
    request: Request
    params: SamplingParams
    wants_logits: bool


class Cancel(NamedTuple):
    id: int


class Stop(NamedTuple):
    problem: str | None = None


class WarmUp(NamedTuple):
    max_rows: int
    longest: int


Order = Start | Cancel | ModeConfig | WarmUp | Stop
Delivery = tuple[int, Piece | None, Result | BaseException | None]


class ReplicaOutput(NamedTuple):
    """What a leader tells the router after each step, and at each heartbeat while it is idle."""

    logits: list[tuple[int, Tensor]]
    deliveries: list[Delivery]
    stats: Stats
    end: Stop | None = None
    warm_ups: int = 0  # so far


class _Relay(Job):
    """Stands for a job that rank 0 has."""

    def __init__(self, id_: int, deliveries: list[Delivery]) -> None:
        self.id, self._deliveries = id_, deliveries

    def _deliver(self, piece: Piece | None, outcome: Result | BaseException | None) -> None:
        self._deliveries.append((self.id, piece, outcome))


class Replica:
    """Steps one client on a thread of its own.

    Attributes:
        inbox: a leader's orders.
        reports: by request id, those in which its steps count.
        problem: why it has stopped, unless it was told to.
    """

    def __init__(self, ranks: Ranks, client: EngineClient, models: Models, tokenizer: Any, mode: ModeConfig) -> None:
        self.ranks, self.client, self.mode_config = ranks, client, mode
        self.inbox: SimpleQueue[list[Order]] = SimpleQueue()
        self.reports: dict[int, tuple[Report, ...]] = {}
        self.problem: str | None = None
        self.last_step = time.monotonic()
        self._models, self._tokenizer = models, tokenizer
        self._peers = ranks.channels_in_group()
        self._logits: list[tuple[int, Tensor]] = []
        self._deliveries: list[Delivery] = []
        self._stop: Stop | None = None
        self._to_warm_up: list[WarmUp] = []
        self._warm_ups = 0

    def start(self, tell: Callable[[ReplicaOutput], None] | None) -> threading.Thread:
        """A leader gives its outputs to `tell`. A follower has None."""
        return started("engine", self._run, tell)

    def abandon(self, problem: str) -> None:
        """Stop after this step, without a word to the group."""
        self._stop = self._stop or Stop(problem)

    def free(self) -> None:
        """Captures hold the group's collectives, so they go first."""
        self.client.free()
        del self._models
        self.ranks.close()

    @torch.no_grad()
    def _run(self, tell: Callable[[ReplicaOutput], None] | None) -> None:
        try:
            if self.ranks.device.type == "cuda":
                torch.cuda.set_device(self.ranks.device)
            if tell is None:
                self._follow()
            else:
                self._lead(tell)
        except RankFailure as error:
            self._stop = Stop(str(error))
        except BaseException as error:
            self._stop = Stop(f"rank {self.ranks.rank} has failed ({type(error).__name__}: {error})")
        self.problem = None if self._stop is None else self._stop.problem
        if tell is not None:
            with suppress(RankFailure):
                tell(ReplicaOutput([], [], self.client.stats, self._stop))

    def _lead(self, tell: Callable[[ReplicaOutput], None]) -> None:
        ended: list[Order] = []  # by a stop string or an error, of which the followers know nothing
        while self._stop is None:
            orders = [*ended, *self._next_orders()]
            self._obey(orders)
            for follower in self._peers:
                follower.send((orders, self._state()))
            self._step()
            ended = [Cancel(id_) for id_, _, outcome in self._deliveries if outcome is not None]
            tell(ReplicaOutput(self._logits.copy(), self._deliveries.copy(), self.client.stats, None, self._warm_ups))
            self._logits.clear()
            self._deliveries.clear()

    def _follow(self) -> None:
        while self._stop is None:
            orders, state = self._peers[0].receive()
            self._obey(orders)
            if state != self._state():
                raise RuntimeError("its requests have other tokens than its leader's; use like machines in a group")
            self._step()
            self._deliveries.clear()

    def _next_orders(self) -> list[Order]:
        orders: list[Order] = []
        with suppress(Empty):
            orders += self.inbox.get(not self.client.states, self.ranks.heartbeat)
            while True:
                orders += self.inbox.get_nowait()
        return orders

    def _obey(self, orders: list[Order]) -> None:
        for order in orders:
            if isinstance(order, Start):
                self.client.add([self._new_state(order)], self._models, self._step_mode())
            elif isinstance(order, Cancel):
                self.client.cancel(order.id)
            elif isinstance(order, ModeConfig):
                self.mode_config = order
            elif isinstance(order, WarmUp):
                self._to_warm_up.append(order)
            else:
                self._stop = order

    def _new_state(self, order: Start) -> RequestState:
        job = _Relay(order.id, self._deliveries)
        if self.ranks.rank:  # whose clock may be another machine's
            order.request.last_token_time = time.perf_counter()
        if self.ranks.place.rank:
            order.request.collected.logits = order.request.collected.hidden = None  # only the leader reports them
            return RequestState(job, order.request, SamplingParams(), tokenizer=None)
        state = RequestState(job, order.request, order.params, self._tokenizer, self.reports.pop(order.id, ()))
        state.send_logits_to(partial(self._keep_logits, order.id) if order.wants_logits else None)
        return state

    def _keep_logits(self, id_: int, logits: Tensor) -> None:
        self._logits.append((id_, logits.to("cpu", copy=True)))

    def _state(self) -> int:
        """A hash of every request's progress, which must be the same on each rank of the group."""
        states = self.client.states.items()
        return hash(tuple((id_, len(each.request.tokens), each.request.tokens[-1]) for id_, each in states))

    def _step_mode(self) -> ModeConfig:
        compiles_together = bool(self._peers) and self.mode_config.traits.compiles
        return self.mode_config._replace(strict=True) if compiles_together else self.mode_config

    def _step(self) -> None:
        """In a group, a step that fails or starts again on one rank leaves the others in the middle of theirs."""
        while self._to_warm_up:
            [report] = self.reports.pop(WARM_UP_ID, [Report(self.mode_config.mode)])
            self.client.warm_up(self._models, self._step_mode(), *self._to_warm_up.pop(0), report)
            self._warm_ups += 1
        if self.client.states and self._stop is None:
            error = self.client.step(self._step_mode())
            if isinstance(error, FallbackError) and not self.mode_config.strict:
                reason = str(error).partition(": ")[2].partition("; it runs")[0]
                error = FallbackError(f"{reason}; a tensor-parallel group cannot fall back, so use replay")
            if error is not None and self._peers:
                raise error
        self.last_step = time.monotonic()


def started(role: str, function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=f"graphswitch {role}", daemon=True)
    thread.start()
    return thread

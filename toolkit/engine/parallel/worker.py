"""A parallel engine on a rank other than 0. It takes no requests, and serves rank 0's until that closes its own."""

import atexit
import pickle
import time
from dataclasses import replace
from functools import partial

from graphswitch.eager.collectives import RankFailure
from graphswitch.eager.cpu import release_threads
from graphswitch.engine.delivery.results import Result, Stats

from .channel import Channel
from .replica import Order, Replica, ReplicaOutput, Stop, started


class Worker:
    """The backend of such a rank, in place of an `EngineThread`."""

    def __init__(self, replica: Replica) -> None:
        self.mode_config, self._replica, self._ranks = replica.mode_config, replica, replica.ranks
        self._is_closed = False
        channel = None if self._ranks.place.rank else self._ranks.channel_to(0, self._ranks.timeout)
        release_threads()
        self._threads = [replica.start(None if channel is None else partial(_tell, channel))]
        if channel is not None:
            self._threads.append(started("link", self._listen, channel))
        atexit.register(self.close)

    @property
    def stats(self) -> Stats:
        return self._replica.client.stats

    def abandon(self) -> None:
        """This rank's own code has raised, so it does not wait for rank 0."""
        self._is_closed = True
        atexit.unregister(self.close)
        self._replica.abandon(f"rank {self._ranks.rank} has left with an error")
        self._ranks.shut_down(self._threads, False, self._replica.free)

    def close(self, wait: bool = False) -> None:
        """Returns once rank 0 has closed its engine. Raises RankFailure if the job ended otherwise."""
        if self._is_closed:
            return
        self._is_closed, ranks, problem = True, self._ranks, None
        atexit.unregister(self.close)
        try:
            while self._threads[0].is_alive() and problem is None:
                self._threads[0].join(ranks.heartbeat)
                if time.monotonic() - self._replica.last_step > ranks.timeout + 5 * ranks.heartbeat:
                    problem = f"rank {ranks.rank} has not finished a step within rank_timeout"
        except BaseException:
            self.abandon()
            raise
        problem = self._replica.problem or problem
        ranks.shut_down(self._threads, problem is None, self._replica.free)
        if problem is not None:
            raise RankFailure(problem)

    def _listen(self, channel: Channel) -> None:
        orders: list[Order] = []
        while not (orders and isinstance(orders[-1], Stop)) and self._threads[0].is_alive():
            try:
                orders = channel.receive()
            except RankFailure as error:
                orders = [Stop(str(error))]
            if orders:
                self._replica.inbox.put(orders)


def _tell(channel: Channel, output: ReplicaOutput) -> None:
    channel.send(output._replace(deliveries=[(id_, piece, _portable(end)) for id_, piece, end in output.deliveries]))


def _portable(outcome: Result | BaseException | None) -> Result | BaseException | None:
    if isinstance(outcome, Result) and outcome.hidden_states is not None:
        return replace(outcome, hidden_states=outcome.hidden_states.cpu())
    if isinstance(outcome, BaseException):
        try:
            pickle.loads(pickle.dumps(outcome))
        except Exception:
            return RuntimeError(f"{type(outcome).__name__}: {outcome}")
    return outcome

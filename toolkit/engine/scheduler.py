"""Decides which requests run, which of their tokens each step computes, and gives them blocks."""

from collections import Counter, deque
from typing import NamedTuple

from graphswitch.ops.scope import Scope

from .block_pool import BlockPool
from .prefix_cache import PrefixCache
from .request import FOREVER, Request

MAX_PREFILL_TOKENS = 512


class SchedulerConfig(NamedTuple):
    """Prompts go in chunks of `max_prefill_tokens`, which bounds a step's time and the activations' memory."""

    max_batch_size: int = FOREVER
    max_prefill_tokens: int = MAX_PREFILL_TOKENS


class Scheduler:
    """First come, first served. When blocks run out, the newest request gives up its own and is computed again later.

    No request may need more blocks than the pool's limit. So the oldest can always go on, and all of them end.
    """

    def __init__(self, pool: BlockPool, block_size: int, config: SchedulerConfig) -> None:
        self.requests: dict[Request, None] = {}  # oldest first; `running` and `waiting` divide them
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self.prefixes = PrefixCache(pool, block_size)
        self.counts = Counter(steps=0, preemptions=0, reused_tokens=0)
        self.config, self._pool, self._block_size = config, pool, block_size

    def add(self, request: Request) -> None:
        """One that has blocks goes on from those."""
        self.requests[request] = None
        (self.running if request.blocks else self.waiting).append(request)

    def remove(self, request: Request) -> None:
        """The blocks of one that is not here are not counted as its own, so they are only forgotten."""
        self.prefixes.leave(request)
        blocks, request.blocks = request.blocks, []
        if request in self.requests:
            del self.requests[request]
            (self.running if request in self.running else self.waiting).remove(request)
            self._pool.release(blocks)

    def repair(self) -> None:
        """After an interruption at any point, work everything out again from the requests."""
        for request in self.requests:
            if not request.blocks:
                request.computed = 0
            request.revise()
        self.running = [request for request in self.requests if request.blocks]
        self.waiting = deque(request for request in self.requests if not request.blocks)
        self._pool.recount(request.blocks for request in self.requests)

    def schedule(self) -> dict[Request, int]:
        """The requests in the next step, and how many tokens each computes. Raises MemoryError.

        Requests that cannot share a step, such as those in different modes, take turns.
        """
        preemptions = self.counts["preemptions"]
        self._extend_running()
        if self.waiting and self.counts["preemptions"] == preemptions:
            self._admit()
        if not (runnable := [request for request in self.running if request.is_runnable]):
            return {}
        self.counts["steps"] += 1
        key = min(runnable, key=lambda request: request.last_step).step_key
        budget, plan = self.config.max_prefill_tokens, {}
        for request in runnable:
            if request.step_key == key:
                request.last_step = self.counts["steps"]
                if request.is_decoding:
                    plan[request] = 1
                elif budget:
                    plan[request] = min(request.pending, budget)
                    budget -= plan[request]
        return plan

    def largest_call(self) -> list[Request]:
        """The requests of the call that needs the most blocks."""
        needs: Counter[Scope] = Counter()
        for request in self.requests:
            needs[request.scope] += self._missing(request) + len(request.blocks)
        [(scope, _)] = needs.most_common(1)
        return [request for request in self.requests if request.scope is scope]

    def blocks_to_start(self, request: Request) -> int:
        """At most. A fork shares all but its last."""
        return 1 if request.fork_of is not None else self._missing(request)

    def reserve_drafts(self, request: Request, count: int) -> int:
        """Room for as many of these drafts as can be had without harm to another request."""
        wanted = self._missing(request, count)
        if wanted > 0:
            request.blocks += self._pool.allocate(max(0, min(wanted, self._pool.available - len(self.running) + 1)))
        return min(count, len(request.blocks) * self._block_size - len(request.tokens))

    def _extend_running(self) -> None:
        """Give each runnable request the blocks that it lacks, preempting the newest where there are too few."""
        index = 0
        while index < len(self.running):
            missing = self._missing(self.running[index]) * self.running[index].is_runnable
            if missing > 0 and missing > self._pool.available and len(self.running) > 1:
                self.waiting.appendleft(self.running.pop())
                self._restart(self.waiting[0])
                self.counts["preemptions"] += 1
                continue
            if missing > 0:
                self.running[index].blocks += self._pool.allocate(missing)
            index += 1

    def _admit(self) -> None:
        """Only as many as this step can start on, so that the rest may find their prefixes computed."""
        backlog = sum(r.pending for r in self.running if r.is_runnable and not r.is_decoding)
        while self.waiting and len(self.running) < self.config.max_batch_size:
            request = self.waiting[0]
            if backlog >= self.config.max_prefill_tokens or not self._find_prefix(request):
                return
            # A spare block for each that runs, or the newcomer would be preempted at once.
            if self.running and self._missing(request) + len(self.running) > self._pool.available:
                return self._restart(request)
            request.blocks += self._pool.allocate(max(0, self._missing(request)))
            self.running.append(self.waiting.popleft())
            self.counts["reused_tokens"] += request.computed
            request.scope.count("reused_tokens", request.computed)
            backlog += request.pending

    def _find_prefix(self, request: Request) -> bool:
        """False if it should wait for the request that it is a fork of."""
        if (first := request.fork_of) is not None and first.blocks:
            shared = (request.prompt_len - 1) // self._block_size
            if first.computed < shared * self._block_size:
                return False
            request.blocks = first.blocks[:shared]
            self._pool.retain(request.blocks)
        else:
            self.prefixes.claim(request)
        request.computed = len(request.blocks) * self._block_size
        return True

    def _missing(self, request: Request, drafts: int = 0) -> int:
        return -(-(len(request.tokens) + drafts) // self._block_size) - len(request.blocks)

    def _restart(self, request: Request) -> None:
        blocks, request.blocks, request.computed = request.blocks, [], 0
        request.revise()
        self._pool.release(blocks)

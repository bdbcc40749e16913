"""Decides which requests run, which of their tokens each step computes, and gives them blocks."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.scope import Scope

from . import fairness
from .kv.kv_cache import KVCache
from .kv.prefix_cache import PrefixCache
from .request import FOREVER, Request
from .step_sizes import step_sizes

_MAX_ROWS_OF_LOGITS = 512  # for one request in a step, where a model's own code scores its prompt


class SchedulerConfig(NamedTuple):
    """Prompts go in chunks of `max_prefill_tokens`, which bounds a step's time and the activations' memory."""

    max_batch_size: int = FOREVER
    max_prefill_tokens: int = 0  # 0 takes the device's default


class Scheduler:
    """First come, first served. When blocks run out, the newest request gives up its own and is computed again later.

    Between callers, `fairness` lets a request overtake. It never takes a caller's last place or all of a step's budget.
    No request may need more blocks than the pool's limit. So the oldest can always go on, and all of them end.
    """

    def __init__(self, cache: KVCache, config: SchedulerConfig) -> None:
        self.requests: dict[Request, None] = {}  # oldest first; `running` and `waiting` divide them
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self.prefixes = PrefixCache(cache)
        self.counts = Counter(steps=0, preemptions=0, reused_tokens=0)
        self._is_unlimited = config == SchedulerConfig()
        if not config.max_prefill_tokens:
            config = config._replace(max_prefill_tokens=step_sizes(cache.device).prefill_tokens)
        self.config, self._cache, self._pool, self._block_size = config, cache, cache.pool, cache.block_size
        if cache.windows is not None:
            cache.windows.chunk = config.max_prefill_tokens

    @property
    def _budget(self) -> int:
        """Of a step's prompt tokens. Unless limits were set, it grows with the requests, which each step looks at."""
        return max(self.config.max_prefill_tokens, len(self.running) if self._is_unlimited else 0)

    def add(self, request: Request) -> None:
        """A request that comes with blocks is running at once, and goes on from those."""
        if (first := request.scheduling.fork_of) is not None:
            first.kv.forked_at = (request.prompt_len - 1) // self._block_size * self._block_size
            first.scheduling.chunk_ends.add(first.kv.forked_at)
        self._note_length(request, request.kv.computed)
        self.requests[request] = None
        queue = self.running if request.kv.blocks else self.waiting
        queue.append(request)

    def remove(self, request: Request) -> None:
        """If the request is not here, the pool does not count it as an owner, so its blocks are not released."""
        self.prefixes.leave(request)
        blocks, request.kv.blocks, request.kv.states = request.kv.blocks, [], {}
        if request in self.requests:
            del self.requests[request]
            queue = self.running if request in self.running else self.waiting
            queue.remove(request)
            self._pool.release(blocks)

    def repair(self) -> None:
        """After an interruption at any point, work everything out again from the requests."""
        for request in self.requests:
            if not request.kv.blocks:
                request.kv.computed = 0
            request.revise()
        self.running = [request for request in self.requests if request.kv.blocks]
        self.waiting = deque(request for request in self.requests if not request.kv.blocks)
        self._pool.recount(request.kv.blocks for request in self.requests)

    def schedule(self) -> dict[Request, int]:
        """The requests in the next step, and how many tokens each computes. Raises MemoryError.

        Requests that cannot share a step, such as those in different modes, take turns.
        """
        preemptions = self.counts["preemptions"]
        for request in list(self.running):
            if len(request.tokens) > request.scheduling.recompute_after and request.is_runnable:
                self._requeue(request)
        self._extend_running()
        if self.waiting and self.counts["preemptions"] == preemptions:
            self._admit()
            self._admit_overtakers()
        if not (runnable := [request for request in self.running if request.is_runnable]):
            return {}
        self.counts["steps"] += 1
        key = min(runnable, key=lambda request: request.scheduling.last_step).step_key
        return self._plan([request for request in runnable if request.step_key == key])

    def _plan(self, runnable: list[Request]) -> dict[Request, int]:
        """A token for each decoding request, and the budget of prompt tokens for the others, oldest first."""
        shares = fairness.prefill_shares(runnable, self._budget)
        budget, plan = self._budget - sum(shares.values()), {}
        for request in runnable:
            request.scheduling.last_step = self.counts["steps"]
            budget += shares.get(request, 0)
            if request.is_decoding:
                plan[request] = 1
            elif budget > 0:
                plan[request] = self._chunk_end(request, budget) - request.kv.computed
                budget -= plan[request]
        return plan

    def largest_call(self) -> list[Request]:
        """The requests of the call that needs the most blocks."""
        needs: Counter[Scope] = Counter()
        for request in self.requests:
            needs[request.scope] += self._missing(request) + len(request.kv.blocks)
        [(scope, _)] = needs.most_common(1)
        return [request for request in self.requests if request.scope is scope]

    def make_room(self, requests: Iterable[Request]) -> None:
        """Grow the pool once for all that they need to start, or raise MemoryError. A fork shares all but a block."""
        own, shared = 0, set()
        for request in requests:
            keys = self.prefixes.keys_to_take(request)
            own += 1 if request.scheduling.fork_of is not None else self._missing(request) - len(keys)
            shared.update(keys)
        self._pool.make_room(own + len(shared))

    def reserve_drafts(self, request: Request, count: int) -> int:
        """Room for as many of these drafts as can be had without harm to another request."""
        if (wanted := self._missing(request, count)) > 0:
            spare = self._pool.available - (len(self.running) - 1)  # each other request may need a block next
            request.kv.blocks += self._pool.allocate(max(0, min(wanted, spare)))
        room = min(len(request.kv.blocks) * self._block_size, request.scheduling.recompute_after)
        return min(count, room - len(request.tokens))

    def _chunk_end(self, request: Request, budget: int) -> int:
        """Only at the end of a chunk is a recurrent state written, and only after a full block can another use it."""
        start = request.kv.computed
        end = start + min(request.pending, budget, self.config.max_prefill_tokens)
        if request.is_scoring_prompt and not request.model.spec.is_built_in:
            end = min(end, start + _MAX_ROWS_OF_LOGITS)
        if self._cache.states is not None and request.scheduling.chunk_ends:
            rounded = end - end % self._block_size if end < len(request.tokens) else end
            end = min(each for each in (end, rounded, *request.scheduling.chunk_ends) if each > start)
        return end if request.media is None else request.media.chunk_end(end)

    def _note_length(self, request: Request, length: int) -> None:
        """For LongRoPE: what is in its blocks has been, or will be, computed for a sequence of this length."""
        if (limit := request.model.spec.recomputes_past) is not None:
            request.scheduling.recompute_after = limit if length <= limit else FOREVER
            if request.prompt_len <= limit < length:
                self.prefixes.leave(request)
                request.scheduling.fork_of = None

    def _extend_running(self) -> None:
        """Give each runnable request the blocks that it lacks, preempting the newest where there are too few."""
        index = 0
        while index < len(self.running):
            request = self.running[index]
            missing = self._missing(request) if request.is_runnable else 0
            if missing > 0 and missing > self._pool.available and len(self.running) > 1:
                self._preempt(self.running[-1])
                continue
            if missing > 0:
                request.kv.blocks += self._pool.allocate(missing)
            index += 1

    def _admit(self) -> None:
        """Only as many as this step can start on, so that the rest may find their prefixes computed.

        One whose prefix is being computed waits for it, and keeps its place in the queue while later ones pass.
        """
        backlog, coming, passed = self._backlog(), self._coming(), 0
        while passed < len(self.waiting) and backlog < self._budget:
            request = self.waiting[passed]
            if len(self.running) < self.config.max_batch_size and self.prefixes.would_take(request, coming):
                passed += 1
            elif not self._start(request):
                return
            elif fairness.prefilling([request]):
                backlog += request.pending
                coming |= self.prefixes.coming([request])

    def _admit_overtakers(self) -> None:
        """Let a caller's next request pass far longer prompts, and take a place from a caller that has more."""
        callers = {request.options.caller for request in self.running}
        if not any(callers):
            return
        for request in fairness.first_of_each_caller(self.waiting):
            if self.prefixes.would_take(request, self._coming()):
                continue
            if self._backlog() >= self._budget and not fairness.is_far_shorter(request, self.running):
                continue
            while not self._start(request) and (other := fairness.one_to_yield(request, self.running)):
                self._preempt(other)
            if not request.kv.blocks and request.options.caller not in callers:
                return  # or a stream of smaller requests would starve it

    def _backlog(self) -> int:
        """How many prompt tokens the running requests have left to read."""
        return sum(request.pending for request in fairness.prefilling(self.running))

    def _coming(self) -> set[bytes]:
        return self.prefixes.coming(fairness.prefilling(self.running))

    def _start(self, request: Request) -> bool:
        """Make a waiting request run, if there is a place for it and there are blocks."""
        if len(self.running) >= self.config.max_batch_size:
            return False
        self._note_length(request, len(request.tokens))
        if not self._find_prefix(request):
            return False
        # A spare block for each that runs, or the newcomer would be preempted at once.
        if self.running and self._missing(request) + len(self.running) > self._pool.available:
            self._restart(request)
            return False
        request.kv.blocks += self._pool.allocate(max(0, self._missing(request)))
        self.waiting.remove(request)
        self.running.append(request)
        if not request.scheduling.last_step:  # and not after a preemption
            request.scheduling.reused = request.kv.computed
        self.counts["reused_tokens"] += request.kv.computed
        request.scope.count("reused_tokens", request.kv.computed)
        return True

    def _find_prefix(self, request: Request) -> bool:
        """False if it should wait for the request that it is a fork of."""
        first, shared = request.scheduling.fork_of, (request.prompt_len - 1) // self._block_size
        if first is not None and first.kv.blocks and first.kv.computed < shared * self._block_size:
            return False
        if first is not None and first.kv.blocks and self._can_fork(request, first, shared):
            request.kv.states = {at: slot for at, slot in first.kv.states.items() if at == first.kv.forked_at}
            request.kv.blocks = first.kv.blocks[:shared]
            self._pool.retain(request.kv.blocks)
        else:
            self.prefixes.claim(request)
        request.kv.computed = len(request.kv.blocks) * self._block_size
        return True

    def _can_fork(self, request: Request, first: Request, shared: int) -> bool:
        windows, states = self._cache.windows, self._cache.states
        has_state = states is None or shared * self._block_size in first.kv.states
        return (
            has_state
            and first.scheduling.recompute_after == request.scheduling.recompute_after
            and (not windows or windows.can_resume(first.kv.blocks, shared, request.kv.keeps_windows))
        )

    def _missing(self, request: Request, drafts: int = 0) -> int:
        return ceil_div(len(request.tokens) + drafts, self._block_size) - len(request.kv.blocks)

    def _preempt(self, request: Request) -> None:
        self._requeue(request)
        self.counts["preemptions"] += 1

    def _requeue(self, request: Request) -> None:
        self._restart(request)
        self.running.remove(request)
        self.waiting.appendleft(request)

    def _restart(self, request: Request) -> None:
        kv, blocks = request.kv, request.kv.blocks
        kv.blocks, kv.computed, kv.states = [], 0, {}
        request.revise()
        self._pool.release(blocks)

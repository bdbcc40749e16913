"""Decides which requests run, which of their tokens each step computes, and gives them blocks."""

from collections import Counter, deque
from typing import NamedTuple

from .blocks import BlockPool
from .prefixes import PrefixCache
from .request import FOREVER, Request

MAX_PREFILL_TOKENS = 512


class Policy(NamedTuple):
    """How a scheduler fills its steps.

    Attributes:
        max_prefill_tokens: prompts go in chunks, which bounds a step's time and the activations' memory.
        in_step: each row's last token waits until all rows are at theirs, so logits processors see the whole batch.
    """

    max_batch_size: int = FOREVER
    max_prefill_tokens: int = MAX_PREFILL_TOKENS
    prefix_cache: bool = False
    in_step: bool = False


class Scheduler:
    """First come, first served. When blocks run out, the newest request gives up its own and is computed again later.

    No request may need more blocks than the pool's limit. So the oldest can always go on, and all of them end.
    """

    def __init__(self, pool: BlockPool, block_size: int, policy: Policy, stretches_from: int | None) -> None:
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Request] = deque()
        self.prefixes = PrefixCache(pool, block_size, stretches_from) if policy.prefix_cache else None
        self.counts = Counter(steps=0, preemptions=0, reused_tokens=0)
        self._pool, self._block_size, self._policy = pool, block_size, policy

    def add(self, request: Request) -> None:
        (self.running if self._policy.in_step else self.waiting).append(request)

    def remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        self._release(request)

    def schedule(self) -> dict[Request, int]:
        """The requests in the next step, and how many tokens each computes."""
        self.counts["steps"] += 1
        preemptions = self.counts["preemptions"]
        self._extend_running()
        if self.waiting and self.counts["preemptions"] == preemptions:
            self._admit()
        budget, plan = self._policy.max_prefill_tokens, {r: r.pending for r in self.running if not r.is_paused}
        if self._policy.in_step and sum(plan.values()) - len(plan) <= budget:
            return plan
        for request in plan:
            if self._policy.in_step or not request.is_decoding:
                plan[request] = min(request.pending - self._policy.in_step, budget)
                budget -= plan[request]
        return {request: count for request, count in plan.items() if count}

    def reserve_drafts(self, request: Request, count: int) -> int:
        """Room for as many of these drafts as can be had without harm to another request."""
        wanted = self._missing(request, count)
        if wanted > 0:
            request.blocks += self._pool.allocate(max(0, min(wanted, self._pool.available - len(self.running) + 1)))
        return min(count, len(request.blocks) * self._block_size - len(request.tokens))

    def _extend_running(self) -> None:
        """Give each running request the blocks that it lacks, preempting the newest where there are too few."""
        index = 0
        while index < len(self.running):
            missing = self._missing(self.running[index])  # for a whole prompt at once, so that the cache grows once
            if missing > 0 and missing > self._pool.available and len(self.running) > 1:
                self.waiting.appendleft(self.running.pop())
                self._release(self.waiting[0])
                self.waiting[0].computed = 0
                self.counts["preemptions"] += 1
                continue
            if missing > 0:
                self.running[index].blocks += self._pool.allocate(missing)
            index += 1

    def _admit(self) -> None:
        """Only as many as this step can start on, so that the rest may find their prefixes computed."""
        backlog = sum(r.pending for r in self.running if not r.is_decoding and not r.is_paused)
        while self.waiting and len(self.running) < self._policy.max_batch_size:
            request = self.waiting[0]
            if backlog >= self._policy.max_prefill_tokens:
                return
            if self.prefixes is not None:
                self.prefixes.claim(request)
            # A spare block for each that runs, or the newcomer would be preempted at once.
            if self.running and self._missing(request) + len(self.running) > self._pool.available:
                if self.prefixes is not None:
                    self._release(request)
                    request.computed = 0
                return
            self.running.append(self.waiting.popleft())
            request.blocks += self._pool.allocate(max(0, self._missing(request)))
            self.counts["reused_tokens"] += request.computed
            backlog += request.pending

    def _missing(self, request: Request, drafts: int = 0) -> int:
        return -(-(len(request.tokens) + drafts) // self._block_size) - len(request.blocks)

    def _release(self, request: Request) -> None:
        blocks, request.blocks = request.blocks, []
        self._pool.release(blocks)
        if self.prefixes is not None:
            self.prefixes.leave(request)

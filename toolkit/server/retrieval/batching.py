"""Runs many clients' inputs through one model, a batch at a time."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
BATCH_TOKENS = 2048  # after which a batch takes no further input


@dataclass(eq=False)
class _Job:
    waiting: deque[tuple[Any, int]]  # each input, with its number of tokens
    done: asyncio.Future[list[Any]]
    results: list[Any] = field(default_factory=list)


class Batcher:
    """Requests take turns input by input, so a long one holds up no other. The model has one thread of its own.

    Attributes:
        shares: a batch may have inputs of several requests. That must not change a result.
    """

    def __init__(self, compute: Callable[[list[Any]], Sequence[Any]]) -> None:
        self.shares, self._compute = False, compute
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="graphswitch encoder")
        self._jobs: deque[_Job] = deque()
        self._task: asyncio.Task[None] | None = None

    async def between_batches(self, work: Callable[..., T], *args: Any) -> T:
        """For work with the model's tokenizer, which has one user at a time."""
        return await asyncio.wrap_future(self.thread.submit(work, *args))

    async def run(self, inputs: Sequence[tuple[Any, int]]) -> list[Any]:
        """The result for each input. If this is cancelled, the inputs that wait are dropped."""
        job = _Job(deque(inputs), asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())
        return await job.done

    async def _work(self) -> None:
        while self._jobs:
            await self.between_batches(lambda: None)  # so that inputs which are being checked can join
            if not (batch := self._next_batch()):
                continue
            jobs, inputs = zip(*batch, strict=True)
            try:
                results = await self.between_batches(self._compute, list(inputs))
            except Exception as error:
                for job in jobs:
                    if not job.done.done():
                        job.done.set_exception(error)
                continue
            for job, result in zip(jobs, results, strict=True):
                job.results.append(result)
            for job in jobs:
                if not job.waiting and not job.done.done():
                    job.done.set_result(job.results)

    def _next_batch(self) -> list[tuple[_Job, Any]]:
        batch, tokens = list[tuple[_Job, Any]](), 0
        while self._jobs and tokens < BATCH_TOKENS and (self.shares or not batch):
            job = self._jobs.popleft()
            while job.waiting and not job.done.done() and tokens < BATCH_TOKENS:
                given, count = job.waiting.popleft()
                batch.append((job, given))
                tokens += max(count, 1)
                if self.shares:
                    break
            if job.waiting and not job.done.done():
                self._jobs.append(job)
        return batch

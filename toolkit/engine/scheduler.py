"""Decides which tokens each step computes, and gives them blocks."""

from .blocks import BlockPool
from .request import Request

MAX_PREFILL_TOKENS = 512


class Scheduler:
    """Admits every request at once, and keeps them in step.

    Long prompts go in chunks, which bounds the activations' memory. Each row's last token waits for the step
    in which all rows finish theirs, so logits processors always see the whole batch.
    """

    def __init__(self, pool: BlockPool, block_size: int, max_prefill_tokens: int = MAX_PREFILL_TOKENS) -> None:
        self.running: list[Request] = []
        self._pool = pool
        self._block_size = block_size
        self._max_prefill_tokens = max_prefill_tokens

    def add(self, request: Request) -> None:
        self.running.append(request)

    def remove(self, request: Request) -> None:
        self.running.remove(request)
        blocks, request.blocks = request.blocks, []
        self._pool.release(blocks)

    def schedule(self) -> list[int]:
        """How many tokens each running request computes next."""
        query_lens = [request.pending for request in self.running]
        budget = self._max_prefill_tokens
        if sum(query_lens) - len(query_lens) > budget:
            for row, pending in enumerate(query_lens):
                query_lens[row] = min(pending - 1, budget)
                budget -= query_lens[row]
        for request in self.running:  # for the whole prompt at once, so that the cache grows once
            missing = -(-len(request.tokens) // self._block_size) - len(request.blocks)
            if missing > 0:
                request.blocks += self._pool.allocate(missing)
        return query_lens

"""The generation loop: schedule, run a step, hand out its tokens."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from graphswitch.models.decoder import Decoder
from graphswitch.ops import Finish

from .batch import Batch, build_batch
from .kv_cache import KVCache
from .request import Request
from .scheduler import MAX_PREFILL_TOKENS, Scheduler
from .step import sample, score


class Emitted(NamedTuple):
    """What the running requests' newest tokens were picked from, one row each."""

    logits: Tensor
    scores: Tensor


class Loop:
    """Drives requests through a decoder. Several loops may share a cache; each belongs to one thread."""

    def __init__(self, decoder: Decoder, cache: KVCache, max_prefill_tokens: int = MAX_PREFILL_TOKENS) -> None:
        self._decoder = decoder
        self._cache = cache
        self._scheduler = Scheduler(cache.pool, cache.block_size, max_prefill_tokens)
        self._batch: Batch | None = None
        self._mirrored: list[tuple[Request, int, int]] = []  # each row of the batch: request, query length, blocks

    @property
    def running(self) -> list[Request]:
        return self._scheduler.running

    def submit(self, request: Request) -> None:
        self._scheduler.add(request)

    def replace_last_token(self, request: Request, token: int) -> None:
        """Feed the model this token instead of the one that was picked."""
        request.tokens[-1] = token
        if self._batch is not None:
            row = [mirrored for mirrored, _, _ in self._mirrored].index(request)
            self._batch.history[row, len(request.tokens) - 1] = token

    def close(self) -> None:
        for request in list(self.running):
            self._scheduler.remove(request)

    def advance(self, process: Callable[[Tensor], Tensor] | None = None) -> Emitted:
        """Step until every running request has one more token, and retire those that finish.

        `process` may change the logits between the penalties and the temperature. No lock is held while it runs.
        """
        while (emitted := self._step(process)) is None:
            pass
        return emitted

    def _step(self, process: Callable[[Tensor], Tensor] | None) -> Emitted | None:
        query_lens = self._scheduler.schedule()
        requests = list(self.running)
        emits = query_lens[0] == requests[0].pending
        batch = self._batch_for(requests, query_lens)
        with self._cache.locked() as layers:
            logits, penalised = score(self._decoder, layers, batch, self._cache.block_size, sum(query_lens))
        tokens, scores = sample(process(penalised) if process and emits else penalised, batch)

        self._mirrored = []
        for request, count, token, flag in zip(
            requests, query_lens, tokens.tolist(), batch.finish.tolist(), strict=True
        ):
            request.computed += count
            if request.pending == 0:
                request.tokens.append(token)
            self._mirrored.append((request, request.pending if count else 0, len(request.blocks)))
            if flag != Finish.RUNNING:
                request.finish = Finish(flag)
                self._scheduler.remove(request)
        return Emitted(logits, scores) if emits else None

    def _batch_for(self, requests: list[Request], query_lens: list[int]) -> Batch:
        """The last step's batch, if the state update left it just as this step needs it."""
        wanted = [(request, count, len(request.blocks)) for request, count in zip(requests, query_lens, strict=True)]
        longest = max(len(request.tokens) for request in requests)
        if self._batch is None or wanted != self._mirrored or longest >= self._batch.history.shape[1]:
            self._batch = build_batch(requests, query_lens, self._cache.block_size, self._decoder.embedding.device)
        return self._batch

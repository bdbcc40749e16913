"""The generation loop: schedule, run a step, hand out its tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphswitch.graphs.runner import Runner
from graphswitch.models.decoder import Decoder
from graphswitch.ops import Finish

from .batch import build_batch
from .kv_cache import KVCache
from .request import Request
from .scheduler import MAX_PREFILL_TOKENS, Scheduler
from .stepper import Process, Stepped, Stepper


class Emitted(NamedTuple):
    """What the running requests' newest tokens were picked from, one row each."""

    logits: Tensor
    scores: Tensor


class Loop:
    """Drives requests through a decoder. Several loops may share a cache and a runner; each belongs to one thread."""

    def __init__(
        self, decoder: Decoder, cache: KVCache, runner: Runner, max_prefill_tokens: int = MAX_PREFILL_TOKENS
    ) -> None:
        self._device = decoder.embedding.device
        self._context = None if decoder.position_table is None else len(decoder.position_table)
        self._block_size = cache.block_size
        self._scheduler = Scheduler(cache.pool, cache.block_size, max_prefill_tokens)
        self._stepper = Stepper(decoder, cache, runner)
        self._mirrored: list[tuple[Request, int, int]] = []  # each row of the batch: request, query length, blocks

    @property
    def running(self) -> list[Request]:
        return self._scheduler.running

    def submit(self, request: Request) -> None:
        self._scheduler.add(request)

    def replace_last_token(self, request: Request, token: int) -> None:
        """Feed the model this token instead of the one that was picked."""
        request.tokens[-1] = token
        if self._mirrored:
            row = [mirrored for mirrored, _, _ in self._mirrored].index(request)
            self._stepper.batch.history[row, len(request.tokens) - 1] = token

    def close(self) -> None:
        self._mirrored = []
        self._stepper.close()
        for request in list(self.running):
            self._scheduler.remove(request)

    def advance(self, process: Process | None = None) -> None:
        """Step until every running request has one more token, and retire those that finish.

        `process` may change the logits between the penalties and the temperature. No lock is held while it runs.
        """
        # Steps see one grad mode and one kind of tensor, so that one compile serves every caller.
        if torch.is_inference_mode_enabled() or torch.is_grad_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self.advance(process)
        while not self._step(process):
            pass

    def emitted(self) -> Emitted:
        """Copies from the last `advance`."""
        rows = len(self._mirrored)
        return Emitted(self._stepped.logits[:rows].clone(), self._stepped.scores[:rows].clone())

    def _step(self, process: Process | None) -> bool:
        query_lens = self._scheduler.schedule()
        requests = list(self.running)
        emits = query_lens[0] == requests[0].pending
        self._load(requests, query_lens)
        self._mirrored = []
        is_decode = emits and max(query_lens) == 1
        self._stepped: Stepped = self._stepper.step(sum(query_lens), is_decode, process if emits else None)

        tokens, flags = self._stepped.tokens.tolist(), self._stepper.batch.finish.tolist()
        for request, count, token, flag in zip(requests, query_lens, tokens, flags, strict=False):
            request.computed += count
            if request.pending == 0:
                request.tokens.append(token)
            self._mirrored.append((request, request.pending if count else 0, len(request.blocks)))
            if flag != Finish.RUNNING:
                request.finish = Finish(flag)
                self._scheduler.remove(request)
        return emits

    def _load(self, requests: list[Request], query_lens: list[int]) -> None:
        """Keep the last step's batch, if the state update left it just as this step needs it."""
        wanted = [(request, count, len(request.blocks)) for request, count in zip(requests, query_lens, strict=True)]
        longest = max(len(request.tokens) for request in requests)
        if self._context is not None and longest > self._context:  # a GPU's kernels cannot raise
            raise IndexError(
                f"a row has {longest:,} tokens but the model's context is {self._context:,}; ask for fewer"
            )
        if wanted != self._mirrored or longest >= self._stepper.batch.history.shape[1]:
            self._stepper.load(build_batch(requests, query_lens, self._block_size, self._device))

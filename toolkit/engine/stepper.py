"""Runs a loop's steps as the current mode says: op by op, compiled, or replayed."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor

from graphswitch.eager.cpu import capped_threads
from graphswitch.graphs.compiler import CannotCompile
from graphswitch.graphs.identity import Addresses, describe, placement
from graphswitch.graphs.runner import BACK_ENDS, Bucket, Runner
from graphswitch.models.compiled import CompiledForward
from graphswitch.models.decoder import Decoder, forward
from graphswitch.ops.registry import tensors_in
from graphswitch.ops.scope import Scope, active_scope

from .batch import PADDING, Batch
from .kv_cache import KVCache
from .speculation import Verification
from .step import Forward, Stepped, sample, score

Process = Callable[[Tensor], Tensor]


class Stepper:
    """Holds one loop's batch. Once a step is to be captured, the batch moves into a bucket's static buffers."""

    batch: Batch

    def __init__(self, decoder: Decoder, cache: KVCache, runner: Runner) -> None:
        self._decoder, self._cache, self._runner = decoder, cache, runner
        self._bucket: Bucket | None = None
        self._rows = 0
        self._always_pads = BACK_ENDS[decoder.embedding.device.type].padding_changes_bits  # so eager has replay's
        self._weights: Addresses | None = None

    def load(self, batch: Batch) -> None:
        self.close()
        self.batch, self._rows = batch, len(batch.lengths)

    def close(self) -> None:
        bucket, self._bucket = self._bucket, None
        if bucket is not None:
            self._runner.release(bucket)

    def step(
        self, tokens: int, is_decode: bool, process: Process | None = None, verification: Verification | None = None
    ) -> Stepped:
        """`process` runs between the penalties and the temperature, with no lock held, and splits a capture."""
        scope = active_scope()
        is_captured = scope is not None and scope.mode in ("graph", "replay")
        if is_decode and (is_captured or self._always_pads):
            if self._bucket is None:
                self._bucket = self._runner.lease_padded(self.batch, PADDING)
                self.batch = Batch(*self._bucket.buffers)
            tokens = len(self.batch.lengths)
        run = partial(self._step, tokens, process, verification)
        if scope is None or not is_captured:
            return run(partial(forward, self._decoder), None)
        if self._weights is None or self._weights.have_moved():
            self._weights = Addresses(tensors_in(self._decoder))
            self._placement: Hashable = None
            self._compiled: CompiledForward | None = None
        if scope.mode == "replay":
            return run(partial(forward, self._decoder), scope if is_decode else None)
        self._compiled = self._compiled or CompiledForward(self._decoder)
        try:
            with capped_threads():
                return run(self._compiled, scope if is_decode else None)
        except CannotCompile as problem:  # only the cache has been written, and the same values go there again
            scope.fall_back(f"the decoder cannot be compiled, because {problem}; it runs as in replay")
        with scope.inner("replay"):
            return self.step(tokens, is_decode, process, verification)

    def _step(
        self,
        tokens: int,
        process: Process | None,
        verification: Verification | None,
        run_decoder: Forward,
        capturing: Scope | None,
    ) -> Stepped:
        batch, block_size = self.batch, self._cache.block_size

        def whole() -> Stepped:
            output, penalised = score(run_decoder, layers, batch, block_size, tokens)
            return Stepped._make((*output, *sample(penalised, batch, verification)))

        with self._cache.locked() as layers:
            if capturing is not None:
                self._placement = self._placement or describe(self._decoder, placement)
                self._runner.anchor((self._placement, self._cache.version))
            if process is None:
                stepped: Stepped = self._run("whole", whole, capturing, verification)
                return stepped
            scoring = partial(score, run_decoder, layers, batch, block_size, tokens)
            output, penalised = self._run("score", scoring, capturing)
        if self._bucket is None:
            processed = process(penalised)
        else:
            processed = process(penalised[: self._rows].clone())  # a processor may keep what it is given
            if processed.ndim != 2 or len(processed) != self._rows:
                raise ValueError(f"a logits processor must return [{self._rows}, vocab], not {list(processed.shape)}")
            processed = self._bucket.stage(processed, 0)
        sampling = partial(sample, processed, batch, verification)
        return Stepped._make((*output, *self._run("sample", sampling, capturing, processed.shape, verification)))

    def _run(self, name: str, function: Callable[[], Any], capturing: Scope | None, *key: Hashable) -> Any:
        if capturing is None or self._bucket is None:
            return function()
        return self._bucket.run((name, capturing.mode, capturing.invariant, *key), function, capturing)

"""Runs a loop's steps on its batch."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor

from graphswitch.graphs.runner import Bucket
from graphswitch.models.decoder import Forward
from graphswitch.ops.scope import Scope

from .batch import PADDING, Batch
from .driver import Driver
from .speculation import Verification
from .step import Stepped, sample, score

Process = Callable[[Tensor], Tensor]


class Stepper:
    """Holds one loop's batch. Once a step is to be captured, the batch moves into a bucket's static buffers."""

    batch: Batch

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._bucket: Bucket | None = None
        self._rows = 0

    def load(self, batch: Batch) -> None:
        self.close()
        self.batch, self._rows = batch, len(batch.lengths)

    def close(self) -> None:
        bucket, self._bucket = self._bucket, None
        if bucket is not None:
            self._driver.runner.release(bucket)

    def step(
        self, tokens: int, is_decode: bool, process: Process | None = None, verification: Verification | None = None
    ) -> Stepped:
        """`process` runs between the penalties and the temperature, with no lock held, and splits a capture."""
        if is_decode and self._driver.pads:
            if self._bucket is None:
                self._bucket = self._driver.runner.lease_padded(self.batch, PADDING)
                self.batch = Batch(*self._bucket.buffers)
            tokens = len(self.batch.lengths)
        return self._driver.drive(
            lambda forward, scope: self._step(tokens, process, verification, forward, scope if is_decode else None)
        )

    def _step(
        self,
        tokens: int,
        process: Process | None,
        verification: Verification | None,
        forward: Forward,
        capturing: Scope | None,
    ) -> Stepped:
        batch, block_size = self.batch, self._driver.cache.block_size

        def whole() -> Stepped:
            output, penalised = score(forward, layers, batch, block_size, tokens)
            return Stepped._make((*output, *sample(penalised, batch, verification)))

        with self._driver.locked(capturing) as layers:
            if process is None:
                stepped: Stepped = self._run("whole", whole, capturing, verification)
                return stepped
            output, penalised = self._run(
                "score", partial(score, forward, layers, batch, block_size, tokens), capturing
            )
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

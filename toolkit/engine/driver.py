"""Runs a decoder as the current mode says: op by op, compiled, or replayed."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from graphswitch.eager.cpu import capped_threads
from graphswitch.graphs.compiler import CannotCompile
from graphswitch.graphs.identity import Addresses, describe, placement
from graphswitch.graphs.runner import BACK_ENDS, Runner
from graphswitch.models.compiled import CompiledForward
from graphswitch.models.decoder import Forward, LayerCache
from graphswitch.models.parts import Decoder
from graphswitch.ops.registry import tensors_in
from graphswitch.ops.scope import Scope, active_scope

from .kv_cache import KVCache

T = TypeVar("T")


class Driver:
    """Runs one reading of a model. An owner that replaces it whenever a weight moves turns `watches_weights` off."""

    def __init__(self, decoder: Decoder, cache: KVCache, runner: Runner, watches_weights: bool = True) -> None:
        self.decoder, self.cache, self.runner = decoder, cache, runner
        self._plain = Forward(decoder)
        self._always_pads = BACK_ENDS[decoder.device.type].padding_changes_bits  # so eager has replay's
        self._watches_weights = watches_weights
        self._weights: Addresses | None = None

    @property
    def pads(self) -> bool:
        """Whether a decode step runs on a bucket's static buffers."""
        return self.decoder.foreign is None and (self._always_pads or self._capturing() is not None)

    def drive(self, step: Callable[[Forward, Scope | None], T]) -> T:
        """`step` is given the decoder, and the scope if that captures. It may be run again after a failed compile."""
        if (scope := self._capturing()) is None:
            return step(self._plain, None)
        if self._weights is None or (self._watches_weights and self._weights.have_moved()):
            self._placement: Hashable = None
            self._compiled = CompiledForward(self.decoder)
            self._weights = Addresses(tensors_in(self.decoder))  # last, since threads may share a driver
        if scope.mode == "replay":
            return step(self._plain, scope)
        try:
            with capped_threads():
                return step(self._compiled, scope)
        except CannotCompile as problem:  # only the cache has been written, and the same values go there again
            scope.fall_back(f"the decoder cannot be compiled, because {problem}; it runs as in replay")
        with scope.inner("replay"):
            return self.drive(step)

    @contextmanager
    def locked(self, capturing: Scope | None) -> Iterator[Sequence[LayerCache]]:
        """The cache's layers. Before a replay, recordings of memory that has moved are dropped."""
        with self.cache.locked() as layers:
            if capturing is not None:
                self._placement = self._placement or describe(self.decoder, placement)
                self.runner.anchor((self._placement, self.cache.version))
            yield layers

    def _capturing(self) -> Scope | None:
        scope = active_scope()
        return scope if scope and scope.mode in ("graph", "replay") and self.decoder.foreign is None else None

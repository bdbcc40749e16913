"""Runs steps on a model as the current mode says: op by op, compiled, or replayed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet, WeakValueDictionary

from torch import Tensor

from graphswitch.eager.cpu import capped_threads, with_team
from graphswitch.graphs.compiler import CannotCompile
from graphswitch.graphs.runner import BACK_ENDS, Runner, padded_rows
from graphswitch.models.decoder import Forward
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.step import LayerCache, StepMedia
from graphswitch.ops.scope import Scope, active_scope

from .input_batch import Batch, InputBatch, Layout, history_length
from .kv_cache import KVCache
from .media import step_media
from .request import Request
from .speculation import AcceptanceRule
from .step import ModelRunnerOutput, forward_and_sample

T = TypeVar("T")
Work = Callable[[Forward, Sequence[LayerCache]], T]

_LEAST_ROWS = 64  # that a batch has room for, so that it need not move as requests join


class ModelRunner:
    """The one way from the core to a model, ours or another framework's. It has one user at a time.

    Attributes:
        batch: where the last step's requests are.
        buckets: for each padded number of rows, a view of a batch and the recordings made on it.
    """

    def __init__(self, cache: KVCache) -> None:
        self.cache, self.buckets = cache, Runner()
        self.batch: InputBatch | None = None
        self._batches: WeakValueDictionary[Hashable, InputBatch] = WeakValueDictionary()  # buckets keep them alive
        self._models: WeakSet[LoadedModel] = WeakSet()

    def execute(self, plan: Mapping[Request, int], rule: AcceptanceRule | None) -> ModelRunnerOutput:
        """Compute so many tokens of each request, and pick the next for those that have no more to compute."""
        requests, model = list(plan), next(iter(plan)).model
        batch, needed = self.batch, Layout.of(requests, _LEAST_ROWS)
        is_fit = batch is not None and (
            batch.layout == needed or (batch.layout.serves(needed) and batch.has_any(requests))
        )
        if batch is None or not is_fit or batch.has_axes != _has_axes(model):
            batch = self.batch = self._batch_of(model, needed)
        plan = {request: plan[request] for request in batch.arrange(requests)}
        rows = len(plan) + sum(len(request.drafts) for request in requests)
        tokens = rows + sum(plan.values()) - len(plan)
        media = _media_of(plan, is_decode=tokens == rows)
        is_padded = tokens == rows and media is None and self.pads(model)
        if is_padded:
            tokens = rows = padded_rows(rows)
        view = batch.load(plan, rows)
        if rule is not None:
            batch.forget_states()
        if is_padded:
            return ModelRunnerOutput(plan, view, *self._decode(model, batch, view, rule))
        options: dict[str, Any] = {"media": media, "needs_hidden": any(r.needs_hidden for r in requests)}
        work = partial(forward_and_sample, view, self.cache.block_size, tokens, rule, **options)
        results: tuple[Any, ...] = self.run(model, work)
        return ModelRunnerOutput(plan, view, *results)

    def warm_up(self, model: LoadedModel, most_rows: int, longest: int, rule: AcceptanceRule | None) -> None:
        """Run every step that requests up to that size will need, on rows that are all padding."""
        lengths = sorted({history_length(1 << bits) for bits in range(longest.bit_length())})
        # A prefill first: on a GPU it has kernels of its own to build.
        view = self._batch_of(model, Layout(_LEAST_ROWS, lengths[0])).load({}, 1)
        self.run(model, partial(forward_and_sample, view, self.cache.block_size, 2, None))
        # The largest come first, so that the others share their outputs' memory.
        for rows in sorted({padded_rows(count) for count in range(1, most_rows + 1)}, reverse=True):
            for length in lengths:
                batch = self._batch_of(model, Layout(max(_LEAST_ROWS, 1 << (rows - 1).bit_length()), length))
                self._decode(model, batch, batch.load({}, rows), rule)
                if _capturing(model) is None:
                    return

    def pads(self, model: LoadedModel) -> bool:
        """Whether a decode step runs on a bucket. Where padding changes bits, `eager` pads too, to have replay's."""
        always = BACK_ENDS[self.cache.device.type].padding_changes_bits and model.decoder.foreign is None
        return always or _capturing(model) is not None

    def run(self, model: LoadedModel, work: Work[T]) -> T:
        """Call a function of the decoder and the cache's layers. It is called again after a failed compile."""
        return self._in_mode(model, lambda forward, layers: _on_team(model, partial(work, forward, layers)))

    def run_bucket(
        self,
        model: LoadedModel,
        key: Hashable,
        make_buffers: Callable[[], Sequence[Tensor]],
        work: Callable[[Sequence[Tensor]], Work[T]],
        name: Hashable = None,
    ) -> T:
        """As `run`, but recorded and replayed if the mode does so. `work` is given the bucket's buffers first."""
        bucket = self.buckets.lease(key, make_buffers)

        def recorded(forward: Forward, layers: Sequence[LayerCache]) -> Any:
            if (scope := _capturing(model)) is None:
                return _on_team(model, partial(step, forward, layers))
            # Recordings hold addresses, so they go when the cache moves, or a model is no longer in use.
            self._models.add(model)
            self.buckets.anchor((self.cache.version, {each.structure for each in self._models}))
            recording = model.structure, scope.mode, scope.invariant, name
            return bucket.run(recording, partial(step, forward, layers), scope)

        try:
            step = work(bucket.buffers)
            result: T = self._in_mode(model, recorded)
            return result
        finally:
            self.buckets.release(bucket)

    def _decode(
        self, model: LoadedModel, batch: InputBatch, view: Batch, rule: AcceptanceRule | None
    ) -> tuple[Any, ...]:
        work = partial(forward_and_sample, view, self.cache.block_size, rows := len(view.lengths), rule)
        return self.run_bucket(model, (batch, rows), lambda: view, lambda _: work, rule)

    def _in_mode(self, model: LoadedModel, work: Work[T]) -> T:
        with self.cache.locked() as layers:
            if (scope := _capturing(model)) is None or scope.mode == "replay":
                return work(model.plain, layers)
            try:
                with capped_threads():
                    return work(model.compiled, layers)
            except CannotCompile as problem:  # only the cache has been written, and the same values go there again
                scope.fall_back(f"the decoder cannot be compiled, because {problem}; it runs as in replay")
            with scope.inner("replay"):
                return work(model.plain, layers)

    def _batch_of(self, model: LoadedModel, layout: Layout) -> InputBatch:
        key = layout, _has_axes(model)
        batch = self._batches.get(key) or InputBatch(layout, self.cache.device, self.cache, key[1])
        return self._batches.setdefault(key, batch)


def _has_axes(model: LoadedModel) -> bool:
    return any(rope.axes for rope in model.decoder.ropes)


def _media_of(plan: Mapping[Request, int], is_decode: bool) -> StepMedia | None:
    """A decode step needs only the positions, which its batch has."""
    if not any(request.media is not None and not (is_decode and request.is_decoding) for request in plan):
        return None
    return step_media([(r.media, r.computed, r.computed + count + len(r.drafts)) for r, count in plan.items()])


def _capturing(model: LoadedModel) -> Scope | None:
    scope = active_scope()
    return scope if scope and scope.mode in ("graph", "replay") and model.decoder.foreign is None else None


def _on_team(model: LoadedModel, function: Callable[[], T]) -> T:
    """The threads stand by only if nothing but our CPU kernels will want them."""
    scope, decoder = active_scope(), model.decoder
    if scope is None or scope.mode not in ("eager", "replay") or scope.audit or scope.interceptor:
        return function()
    with scope.tallied_at_the_end():
        return with_team(function) if decoder.foreign is None and decoder.device.type == "cpu" else function()

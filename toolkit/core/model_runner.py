"""Runs steps on a model as the current mode says: op by op, compiled, or replayed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet, WeakValueDictionary

from torch import Tensor

from graphswitch.eager.cpu import capped_threads, with_team
from graphswitch.graphs.compiler import CannotCompile
from graphswitch.graphs.runner import BACK_ENDS, Runner, padded_rows
from graphswitch.models.forward.decoder import Forward
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.step import LayerCache, StepMedia
from graphswitch.ops.runtime.scope import Scope, active_scope

from .input_batch import Batch, InputBatch, Layout
from .kv.kv_cache import KVCache
from .media import step_media
from .mirror import Download
from .request import Request
from .speculation import AcceptanceRule
from .step import ModelRunnerOutput, TokensOnlyOutput, brief_step, forward_and_sample
from .step_sizes import is_async_device, step_sizes

T = TypeVar("T")
Work = Callable[[Forward, Sequence[LayerCache]], T]


class _Kind(NamedTuple):
    """All that tells apart the padded steps of one batch."""

    rows: int
    tokens: int
    rule: AcceptanceRule | None
    is_brief: bool
    needs_hidden: bool = False


class _Ahead(NamedTuple):
    """A decode step that was started before it was asked for. It refers to no request, so it keeps no model alive."""

    rows: dict[tuple[int, int], int]  # by a request's revision and length
    kind: _Kind
    outcomes: Download


class ModelRunner:
    """The one way from the core to a model, ours or another framework's. It has one user at a time.

    Attributes:
        batch: where the last step's requests are.
        buckets: for each padded number of rows, a view of a batch and the recordings made on it.
    """

    def __init__(self, cache: KVCache) -> None:
        self.cache, self.buckets = cache, Runner()
        self.is_async_device, self._sizes = is_async_device(cache.device), step_sizes(cache.device)
        self.batch: InputBatch | None = None
        self._ahead: _Ahead | None = None
        self._batches: WeakValueDictionary[Hashable, InputBatch] = WeakValueDictionary()  # buckets keep them alive
        self._models: WeakSet[LoadedModel] = WeakSet()

    def execute(
        self, plan: Mapping[Request, int], rule: AcceptanceRule | None, runs_ahead: bool = False
    ) -> ModelRunnerOutput | TokensOnlyOutput:
        """Compute so many tokens of each request, and pick the next for those that have no more to compute.

        With `runs_ahead`, the next decode step is started too, so that a GPU works while the host reads this one. The
        call that then finds some of its requests done leaves the others out.
        """
        if not self.is_async_device:
            return self._start(plan, rule)[0]
        with self.cache.locked():  # a step may still be running, and the next may come from another stream
            output, kind = self._take_ahead(plan, rule) or self._start(plan, rule)
            if runs_ahead and kind is not None and output.plan.keys() == plan.keys():
                self._run_ahead(list(output.plan), kind)
        return output

    def make_room(self, rows: int) -> None:
        """From now on every batch holds so many, so that a step of few rows has but one capture."""
        least = max(self._sizes.least_rows, 1 << (rows - 1).bit_length())
        self._sizes = self._sizes._replace(least_rows=least)

    def warm_up(
        self, model: LoadedModel, most_rows: int, longest: int, rule: AcceptanceRule | None, most_tokens: int = 0
    ) -> None:
        """Run every step that requests up to that size will need, on rows that are all padding."""
        sizes, is_brief = self._sizes, self._is_brief((), rule)
        lengths = sorted({sizes.history(1 << bits) for bits in range(longest.bit_length())})
        batches = [self._batch_of(model, Layout(sizes.least_rows, length)) for length in lengths]
        shapes = {(rows, rows) for rows in map(padded_rows, range(1, most_rows + 1))}
        if self._pads_prompts(model) and _capturing(model) is not None:
            shapes |= {(sizes.least_rows, sizes.padded_tokens(n + 1, sizes.least_rows)) for n in range(most_tokens)}
        else:  # on a GPU, a prefill has kernels of its own to build
            self.run(model, partial(forward_and_sample, batches[0].load({}, 1), self.cache.block_size, 2, None))
        # The largest come first, so that the others share their outputs' memory.
        for rows, tokens in sorted(shapes, reverse=True):
            for batch in batches:
                with self.cache.locked():
                    self._step(model, batch, batch.load({}, rows), _Kind(rows, tokens, rule, is_brief))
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

    def _start(
        self, plan: Mapping[Request, int], rule: AcceptanceRule | None
    ) -> tuple[ModelRunnerOutput | TokensOnlyOutput, _Kind | None]:
        """Run a step. Its kind comes back too, if the device could run the next one with no help from the host."""
        requests, model = list(plan), next(iter(plan)).model
        batch = self._batch_for(model, requests)
        plan = {request: plan[request] for request in batch.arrange(requests)}
        rows = len(plan) + sum(len(request.drafts) for request in requests)
        tokens = rows + sum(plan.values()) - len(plan)
        media, needs_hidden = _media_of(plan, is_decode=tokens == rows), any(r.needs_hidden for r in requests)
        kind, is_brief = None, self._is_brief(requests, rule)
        if media is None and tokens == rows and self.pads(model):
            kind = _Kind(rows := padded_rows(rows), rows, rule, is_brief)
        elif media is None and self._pads_prompts(model):
            kind = _Kind(
                rows := batch.layout.rows, self._sizes.padded_tokens(tokens, rows), rule, is_brief, needs_hidden
            )
        view = batch.load(plan, rows)
        if rule is not None:
            batch.forget_states()
        if kind is None:
            options: dict[str, Any] = {"media": media, "needs_hidden": needs_hidden}
            work = partial(forward_and_sample, view, self.cache.block_size, tokens, rule, **options)
            results: Any = self.run(model, work)
        else:
            results = self._step(model, batch, view, kind)
        if kind is None or not is_brief:
            return ModelRunnerOutput(plan, view, *results), None
        return TokensOnlyOutput(plan, range(len(plan)), Download(results)), kind if kind.tokens == rows else None

    def _run_ahead(self, requests: Sequence[Request], kind: _Kind) -> None:
        batch, model = self.batch, requests[0].model
        if batch is not None and batch.can_go_on(requests):
            batch.go_on(requests)
            rows = {(request.revision, len(request.tokens) + 1): row for row, request in enumerate(requests)}
            self._ahead = _Ahead(rows, kind, Download(self._step(model, batch, batch.view(kind.rows), kind)))

    def _take_ahead(
        self, plan: Mapping[Request, int], rule: AcceptanceRule | None
    ) -> tuple[TokensOnlyOutput, _Kind | None] | None:
        """A row that nobody takes has written only past the end of its request's cache, and so does no harm."""
        ahead, self._ahead = self._ahead, None
        if ahead is None or self.batch is None:
            return None
        places = {request: ahead.rows.get((request.revision, len(request.tokens))) for request in plan if rule is None}
        done = dict(sorted(((r, row) for r, row in places.items() if row is not None), key=lambda pair: pair[1]))
        if not (is_whole := len(done) == len(ahead.rows)):
            self.batch.forget_states()
        output = TokensOnlyOutput(dict.fromkeys(done, 1), list(done.values()), ahead.outcomes)
        return (output, ahead.kind if is_whole else None) if done else None

    def _step(self, model: LoadedModel, batch: InputBatch, view: Batch, kind: _Kind) -> Any:
        sizes = view, self.cache.block_size, kind.tokens
        work: Work[Any] = partial(forward_and_sample, *sizes, kind.rule, needs_hidden=kind.needs_hidden)
        work = partial(brief_step, *sizes) if kind.is_brief else work
        return self.run_bucket(model, (batch, kind.rows, kind.tokens), lambda: view, lambda _: work, kind)

    def _is_brief(self, requests: Sequence[Request], rule: AcceptanceRule | None) -> bool:
        return self.is_async_device and rule is None and all(request.keeps_only_tokens for request in requests)

    def _pads_prompts(self, model: LoadedModel) -> bool:
        return bool(self._sizes.token_step) and model.decoder.foreign is None

    def _batch_for(self, model: LoadedModel, requests: Sequence[Request]) -> InputBatch:
        batch, needed = self.batch, Layout.of(requests, self._sizes)
        is_fit = batch is not None and (
            batch.layout == needed or (batch.layout.serves(needed) and batch.has_any(requests))
        )
        if batch is None or not is_fit or batch.has_axes != _has_axes(model):
            batch = self.batch = self._batch_of(model, needed)
        return batch

    def _in_mode(self, model: LoadedModel, work: Work[T]) -> T:
        with self.cache.locked() as layers:
            if (scope := _capturing(model)) is None or not scope.traits.compiles:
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
    return scope if scope and scope.traits.captures and model.decoder.foreign is None else None


def _on_team(model: LoadedModel, function: Callable[[], T]) -> T:
    """The threads stand by only if nothing but our CPU kernels will want them."""
    scope, decoder = active_scope(), model.decoder
    if scope is None or not scope.traits.has_eager_bits or scope.audit or scope.interceptor:
        return function()
    with scope.tallied_at_the_end():
        return with_team(function) if decoder.foreign is None and decoder.device.type == "cpu" else function()

"""Runs steps on a model as the current mode says: op by op, compiled, or replayed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from graphswitch.eager.cpu import capped_threads, has_only_our_kernels, with_team
from graphswitch.graphs.compiler import CannotCompile
from graphswitch.graphs.policy import RUNS_TO_REPAY, Action
from graphswitch.graphs.runner import BACK_ENDS, Buckets, padded_rows
from graphswitch.models.protocol import Model, ModelForward
from graphswitch.models.step import LayerCache, StepMedia
from graphswitch.ops.runtime.integers import next_power_of_2
from graphswitch.ops.runtime.scope import Scope, active_scope
from graphswitch.ops.runtime.trees import tensors_in

from .input_batch import Batch, InputBatch, Layout
from .kv.kv_cache import KVCache
from .media import Span, step_media
from .mirror import Download
from .request import Request
from .speculation import AcceptanceRule
from .step import ModelRunnerOutput, StepKind, TokensOnlyOutput, draft_step, forward_and_sample
from .step_builder import RowBuffers, Rows
from .step_sizes import StepSizes, is_async_device, step_sizes

_SHORTEST_HISTORY_IN_AUTO = 512
T = TypeVar("T")
Work = Callable[[Any, Sequence[LayerCache]], T]
"""A function of a model's forward, plain or compiled, and of the cache's layers."""


class _StepAhead(NamedTuple):
    """A decode step that was started before it was asked for. It refers to no request, so it keeps no model alive."""

    rows: dict[tuple[int, int], int]  # by a request's revision and length
    kind: StepKind
    outcomes: Download


class _Started(NamedTuple):
    output: ModelRunnerOutput | TokensOnlyOutput
    repeatable: StepKind | None = None  # its kind, if the device could run the next step with no help from the host


class ModelRunner:
    """The one way from the core to a model, ours or another framework's. It has one user at a time.

    Attributes:
        buckets: for each padded number of rows, a view of a batch and the captures made on it.
        has_replayed: the last step was a replay.
    """

    def __init__(self, cache: KVCache) -> None:
        self.cache, self.buckets = cache, Buckets()
        self.is_async_device, self._sizes = is_async_device(cache.device), step_sizes(cache.device)
        self.has_replayed = False
        self._runs_before_capture = RUNS_TO_REPAY  # in `auto`
        self._ahead: _StepAhead | None = None
        # Buckets keep their buffers alive. So does the runner, for the last step of each of these kinds.
        self._buffers: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._batch: InputBatch | None = None
        self._draft_batch: InputBatch | None = None
        self._direct_rows: RowBuffers | None = None

    def execute(
        self, plan: Mapping[Request, int], rule: AcceptanceRule | None, runs_ahead: bool = False
    ) -> ModelRunnerOutput | TokensOnlyOutput:
        """Compute so many tokens of each request, and pick the next for those that have no more to compute.

        With `runs_ahead`, the next decode step is started too, so that a GPU works while the host reads this one. The
        call that then finds some of its requests done leaves the others out.
        """
        if not self.is_async_device:
            return self._start(plan, rule).output
        with self.cache.locked():  # a step may still be running, and the next may come from another stream
            output, repeatable = self._take_ahead(plan, rule) or self._start(plan, rule)
            if runs_ahead and repeatable is not None and output.plan.keys() == plan.keys():
                self._run_ahead(list(output.plan), repeatable)
        return output

    def draft(
        self, counts: Mapping[Request, int], drafter: ModelForward, version: Hashable
    ) -> tuple[list[int], list[float]]:
        """The drafter's token and its margin at each request's last `count` places, of which its drafts are the last.

        The drafter reads the model's cache. What it writes there, the step that checks the drafts writes again.
        `version` stands for its weights.
        """
        requests = list(counts)
        model = requests[0].model
        batch = self._draft_batch = self._batch_for(model, requests, self._draft_batch, "drafts")
        view = batch.load_last_drafts(counts)

        def work(_: object, layers: Sequence[LayerCache]) -> Any:
            return draft_step(view, self.cache.block_size, drafter, layers)

        tokens, margins = self.run_bucket(model, (batch, sum(counts.values())), view, version, work)
        return tokens.tolist(), margins.tolist()

    def make_room(self, rows: int) -> None:
        """From now on every batch holds so many, so that a step of few rows has only one capture."""
        self._sizes = self._sizes._replace(min_rows=max(self._sizes.min_rows, next_power_of_2(rows)))

    def warm_up(
        self, model: Model, max_rows: int, max_length: int, rule: AcceptanceRule | None, max_tokens: int = 0
    ) -> None:
        """Run every step that requests up to that size will need, on rows that are all padding."""
        sizes, captures = self._sizes_for(model), _capturing_scope(model) is not None
        histories = sorted({sizes.history(1 << bits) for bits in range(max_length.bit_length())})
        batches = [self._batch_of(model, Layout(sizes.min_rows, history)) for history in histories]
        shapes = {(rows, rows) for rows in map(padded_rows, range(1, max_rows + 1))}
        if captures and self._pads_prompts(model):
            prompt_tokens = {sizes.padded_tokens(tokens, sizes.min_rows) for tokens in range(1, max_tokens + 1)}
            shapes |= {(sizes.min_rows, tokens) for tokens in prompt_tokens}
        else:  # on a GPU, a prefill has kernels of its own to build
            self.run(model, self._step(batches[0].load({}, 1), StepKind(rows=1, tokens=2)))
        # The largest come first, so that the others share their outputs' memory.
        try:
            self._runs_before_capture = 0
            for rows, tokens in sorted(shapes, reverse=True):
                for batch in batches:
                    with self.cache.locked():
                        batch.load({}, rows)
                        self._run_padded(model, batch, StepKind(rows, tokens, rule, self._is_tokens_only((), rule)))
                    if not captures:
                        return
        finally:
            self._runs_before_capture = RUNS_TO_REPAY

    def bucket_rows(self, model: Model, rows: int) -> int | None:
        """The rows of the bucket that a decode step runs on, if it runs on one.

        Where padding changes bits, every mode pads, to have replay's. Elsewhere `auto` does not, since it costs time.
        """
        if model.spec.is_built_in and BACK_ENDS[self.cache.device.type].padding_changes_bits:
            return padded_rows(rows)
        if (scope := _capturing_scope(model)) is None:
            return None
        return rows if scope.traits.adapts else padded_rows(rows)

    def direct_rows(self, rows: int, longest: int) -> RowBuffers:
        """Buffers for a step of a direct call. They are apart from the requests', which a step ahead relies on."""
        sizes = next_power_of_2(rows), self._sizes.history(longest)
        if (buffers := self._buffers.get(sizes)) is None:
            buffers = self._buffers[sizes] = RowBuffers(*sizes, self.cache.device, self.cache, has_positions=True)
        self._direct_rows = buffers
        return buffers

    def run(self, model: Model, work: Work[T]) -> T:
        """With no capture. The work is called again after a failed compile."""
        self.has_replayed = False
        return self._in_mode(model, lambda forward, layers: _op_by_op(model, partial(work, forward, layers)))

    def run_bucket(self, model: Model, key: Hashable, view: Batch | Rows, name: Hashable, work: Work[T]) -> T:
        """As `run`, but captured and replayed if the mode does so. `key` stands for the view that the work reads."""

        def captured(forward: Any, layers: Sequence[LayerCache]) -> Any:
            function = partial(work, forward, layers)
            if (scope := _capturing_scope(model)) is None:
                return _op_by_op(model, function)
            # Captures hold addresses. The cache's are the anchor, and the weights' are part of the model's structure.
            self.buckets.anchor(self.cache.version)
            signature = model.structure, scope.mode, scope.invariant, name
            runs_first = self._runs_before_capture if scope.traits.adapts else 0
            result = bucket.run(signature, function, scope, partial(_op_by_op, model), runs_first)
            self.has_replayed = bucket.last_action is Action.REPLAY
            return result

        self.has_replayed = False
        bucket = self.buckets.lease(key, lambda: list(tensors_in(view)))
        try:
            result: T = self._in_mode(model, captured)
            return result
        finally:
            self.buckets.release(bucket)

    def _start(self, plan: Mapping[Request, int], rule: AcceptanceRule | None) -> _Started:
        requests = list(plan)
        model = requests[0].model
        batch = self._batch = self._batch_for(model, requests, self._batch)
        plan = {request: plan[request] for request in batch.arrange(requests)}
        drafts = sum(len(request.drafts) for request in requests)
        rows, tokens = len(plan) + drafts, sum(plan.values()) + drafts
        needs_hidden = any(request.needs_hidden for request in requests)
        media = _media_of(plan, is_decode=tokens == rows)

        is_tokens_only = self._is_tokens_only(requests, rule)
        padded = None
        if media is None and tokens == rows and (all_rows := self.bucket_rows(model, rows)):
            padded = StepKind(all_rows, all_rows, rule, is_tokens_only)
        elif media is None and self._pads_prompts(model):
            all_rows = batch.layout.rows
            padded = StepKind(all_rows, self._sizes.padded_tokens(tokens, all_rows), rule, is_tokens_only, needs_hidden)

        view = batch.load(plan, rows if padded is None else padded.rows)
        if rule is not None:
            batch.forget_progress()
        if padded is None:
            kind = StepKind(rows, tokens, rule, needs_hidden=needs_hidden)
            return _Started(ModelRunnerOutput(plan, view, *self.run(model, self._step(view, kind, media))))
        results = self._run_padded(model, batch, padded)
        if not is_tokens_only:
            return _Started(ModelRunnerOutput(plan, view, *results))
        output = TokensOnlyOutput(plan, range(len(plan)), Download(results))
        return _Started(output, padded if padded.tokens == padded.rows else None)

    def _run_ahead(self, requests: Sequence[Request], kind: StepKind) -> None:
        batch = self._batch
        if batch is not None and batch.can_run_ahead(requests):
            batch.load_ahead(requests)
            rows = {(request.revision, len(request.tokens) + 1): row for row, request in enumerate(requests)}
            self._ahead = _StepAhead(rows, kind, Download(self._run_padded(requests[0].model, batch, kind)))

    def _take_ahead(self, plan: Mapping[Request, int], rule: AcceptanceRule | None) -> _Started | None:
        """A row that nobody takes has written only past the end of its request's cache, and so does no harm."""
        ahead, self._ahead = self._ahead, None
        if ahead is None or self._batch is None:
            return None
        by_row: dict[int, Request] = {}
        if rule is None:
            for request in plan:
                if (row := ahead.rows.get((request.revision, len(request.tokens)))) is not None:
                    by_row[row] = request
        takes_all = len(by_row) == len(ahead.rows)
        if not takes_all:
            self._batch.forget_progress()
        if not by_row:
            return None
        rows = sorted(by_row)
        output = TokensOnlyOutput({by_row[row]: 1 for row in rows}, rows, ahead.outcomes)
        return _Started(output, ahead.kind if takes_all else None)

    def _step(self, view: Batch, kind: StepKind, media: StepMedia | None = None) -> Work[Any]:
        return partial(forward_and_sample, view, kind, self.cache.block_size, media=media)

    def _run_padded(self, model: Model, batch: InputBatch, kind: StepKind) -> Any:
        view = batch.view(kind.rows)
        return self.run_bucket(model, (batch, kind.rows, kind.tokens), view, kind, self._step(view, kind))

    def _is_tokens_only(self, requests: Sequence[Request], rule: AcceptanceRule | None) -> bool:
        return self.is_async_device and rule is None and all(request.keeps_only_tokens for request in requests)

    def _sizes_for(self, model: Model) -> StepSizes:
        """In `auto` each number of drafts has captures of its own, so it has fewer lengths of history."""
        if (scope := _capturing_scope(model)) is None or not scope.traits.adapts:
            return self._sizes
        return self._sizes._replace(shortest_history=max(self._sizes.shortest_history, _SHORTEST_HISTORY_IN_AUTO))

    def _pads_prompts(self, model: Model) -> bool:
        return self._sizes.token_step > 0 and model.spec.is_built_in

    def _batch_for(
        self, model: Model, requests: Sequence[Request], last: InputBatch | None, purpose: str = "steps"
    ) -> InputBatch:
        """The last batch is kept while some of the requests are in it, even if it is larger than they need."""
        needed = Layout.of(requests, self._sizes_for(model))
        if last is None or last.has_positions != model.spec.has_multimodal_rope:
            return self._batch_of(model, needed, purpose)
        is_kept = last.layout == needed or (last.layout.serves(needed) and last.has_any(requests))
        return last if is_kept else self._batch_of(model, needed, purpose)

    def _batch_of(self, model: Model, layout: Layout, purpose: str = "steps") -> InputBatch:
        has_positions = model.spec.has_multimodal_rope
        key = layout, has_positions, purpose
        batch: InputBatch | None = self._buffers.get(key)
        if batch is None:
            batch = self._buffers[key] = InputBatch(layout, self.cache.device, self.cache, has_positions)
        return batch

    def _in_mode(self, model: Model, work: Work[T]) -> T:
        with self.cache.locked() as layers:
            if (scope := _capturing_scope(model)) is None or not scope.traits.compiles:
                return work(model.plain, layers)
            # On a GPU, generated code would save no launch, and it was slower than the kernels that it replaced.
            if not self.is_async_device:
                try:
                    with capped_threads():
                        return work(model.compiled, layers)
                except CannotCompile as problem:  # only the cache has been written, and the same values go there again
                    scope.fall_back(f"the decoder cannot be compiled, because {problem}; it runs as in replay")
            with scope.inner("replay"):
                return work(model.plain, layers)


def _media_of(plan: Mapping[Request, int], is_decode: bool) -> StepMedia | None:
    """A decode step needs only the positions, which its batch has."""
    with_media = [request for request in plan if request.media is not None]
    if not with_media or (is_decode and all(request.is_decoding for request in with_media)):
        return None
    spans = [
        Span(request.media, request.kv.computed, request.kv.computed + count + len(request.drafts))
        for request, count in plan.items()
    ]
    return step_media(spans)


def _capturing_scope(model: Model) -> Scope | None:
    """The current scope, if it captures this model's steps."""
    scope = active_scope()
    if scope is None or not model.spec.is_built_in:
        return None
    # In `auto`, a user's kernel is called just as in `eager`.
    may_adapt = scope.traits.adapts and has_only_our_kernels() and not scope.interceptor
    return scope if scope.traits.captures or may_adapt else None


def _op_by_op(model: Model, function: Callable[[], T]) -> T:
    """The threads stand by between ops, if nothing but our CPU kernels will want them."""
    scope = active_scope()
    if scope is None or not scope.traits.has_eager_bits or scope.audit or scope.interceptor:
        return function()
    with scope.tallied_at_the_end():
        return with_team(function) if model.spec.is_built_in and model.spec.device.type == "cpu" else function()

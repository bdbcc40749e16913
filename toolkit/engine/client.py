"""An engine's requests in its core, one step at a time. It has no thread or lock of its own."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from graphswitch.core.core import EngineCore
from graphswitch.core.drafts.choice import SEEN_BY_A_PROCESSOR, speculator_for
from graphswitch.core.drafts.fixed import FixedSpeculator
from graphswitch.core.drafts.proposers import DraftModel
from graphswitch.core.kv.kv_cache import KVCache
from graphswitch.core.request import Request
from graphswitch.core.speculation import Speculator
from graphswitch.eager.cpu import select_instruction_set
from graphswitch.graphs import idle
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.protocol import Model
from graphswitch.ops.runtime.report import Report
from graphswitch.ops.runtime.scope import Scope, innermost
from graphswitch.switch.scopes import new_scope

from .config import EngineConfig, ModeConfig
from .delivery.job import Job
from .delivery.results import Piece, Result, Stats
from .grammars import Grammars
from .request_state import RequestState, error_piece
from .weight_watch import WeightsChanged, WeightWatch, settled_marks


class Models(NamedTuple):
    """The model and its draft model, as they were when a request came."""

    target: Model
    drafter: LoadedModel | None = None


class EngineClient:
    """Adds requests to the core, steps it, and delivers each request's pieces and result.

    `reload` gives the models as they are now, for a request whose logits processors may have changed them.

    Attributes:
        states: of the unfinished requests, by id.
    """

    def __init__(
        self,
        config: EngineConfig,
        report: Report,
        grammars: Grammars,
        send: Callable[[Piece], None] | None = None,
        reload: Callable[[], Models] | None = None,
    ) -> None:
        self.states: dict[int, RequestState] = {}
        self._config, self._report, self._send, self._reload = config, report, send, reload
        self._grammars, self._watch = grammars, WeightWatch()
        self._by_request: dict[Request, RequestState] = {}
        self._cores: dict[str, EngineCore] = {}
        self._speculators: dict[Hashable, Speculator | None] = {}  # by the models' structures
        self._mode = ModeConfig("eager")
        self._earlier_counts = Counter(steps=0, preemptions=0, reused_tokens=0)  # of cores that have been dropped

    @property
    def stats(self) -> Stats:
        running, in_use, counts = 0, 0, self._earlier_counts.copy()
        if (core := self._cores.get("target")) is not None:
            running, in_use = len(core.scheduler.running), core.cache.pool.in_use
            counts.update(core.scheduler.counts)
        return Stats(running, max(len(self.states) - running, 0), in_use, self._config.num_blocks, **counts)

    def add(self, states: Sequence[RequestState], models: Models, mode: ModeConfig) -> None:
        self._switch(mode)
        for state in states:
            self.states[state.job.id] = self._by_request[state.request] = state
        try:
            core = self._core("target", models.target)
            self._watch.forget()
            values = models.target.values()
            for state in states:
                state.values = values
                state.request.bind(models.target, self._scope(state.reports))
                state.request.speculator = self._speculator(core, models, state.request)
                if state.request.matcher is None:  # it has come from another rank
                    state.request.matcher = self._grammars.new_matcher(state.request, models.target.spec.vocab)
            core.add([state.request for state in states], self._config.prefix_cache, values)
        except Exception as error:
            for state in states:
                self._fail(state, error)

    def cancel(self, id_: int) -> None:
        if (state := self.states.get(id_)) is not None:
            self._pass_on(state, partial(state.last_piece, "cancelled"))

    def step(self, mode: ModeConfig) -> BaseException | None:
        """Returns the error that the step failed with, if it did."""
        core = self._cores["target"]
        try:
            self._watch.forget()
            select_instruction_set()
            self._switch(mode)
            requests = core.step()
        except BaseException as error:  # a user's kernel may raise anything, and nobody else would tell the callers
            for request in list(core.scheduler.running or core.scheduler.waiting):
                self._fail(self._by_request[request], error)
            return error
        stepped = [self._by_request[request] for request in requests]
        if any(map(self._watch.has_changed, stepped)):
            changed = self._after_a_write(core)
            stepped = [state for state in stepped if state not in changed]
        for state in stepped:
            self._pass_on(state, partial(self._take, state, core))
        return next((request.error for request in requests if request.error is not None), None)

    def warm_up(self, models: Models, mode: ModeConfig, max_rows: int, longest: int, report: Report) -> None:
        token = innermost.set(self._scope([report], mode))
        try:
            drafts = self._config.draft_tokens if self._config.speculate else 0
            self._core("target", models.target).warm_up(models.target, max_rows, longest, drafts)
            if models.drafter is not None:
                self._core("draft", models.drafter).warm_up(models.drafter, max_rows, longest + drafts)
        finally:
            innermost.reset(token)

    def abandon(self, jobs: Sequence[Job], error: BaseException) -> None:
        """After a failure at any point, fail these unfinished jobs and start again with no cache."""
        self._drop_cores()
        self.states, self._by_request, self._speculators = {}, {}, {}
        self._watch.forget()
        for job in jobs:
            self._deliver(job, error_piece(job.id, error), error)

    def free(self) -> None:
        self._drop_cores()
        self._reload = None

    def _drop_cores(self) -> None:
        cores, self._cores = self._cores, {}
        if "target" in cores:
            self._earlier_counts.update(cores["target"].scheduler.counts)

    def _after_a_write(self, core: EngineCore) -> list[RequestState]:
        """Requests that have given nothing yet start again on the new weights, and the rest fail. Returns both."""
        core.scheduler.prefixes.forget()
        changed = [state for state in self.states.values() if self._watch.has_changed(state)]
        again = [state for state in changed if state.can_start_again]
        for state in changed:
            if not state.can_start_again:
                self._fail(state, WeightsChanged())
        if not again:
            return changed
        core.abort([state.request for state in again])
        try:
            assert self._reload is not None
            models = self._reload()
            marks = settled_marks(models.target)
        except Exception as error:
            for state in again:
                self._fail(state, error)
        else:
            for state in again:
                state.start_again(marks)
            self.add(again, models, self._mode)
        return changed

    def _switch(self, mode: ModeConfig) -> None:
        if mode != self._mode:
            self._mode = mode
            for request, state in self._by_request.items():
                self._cores["target"].rebind(request, request.model, self._scope(state.reports))

    def _scope(self, reports: Sequence[Report], mode: ModeConfig | None = None) -> Scope:
        scope = new_scope(*(mode or self._mode))
        scope.report_to([*reports, self._report])
        return scope

    def _core(self, role: str, model: Model) -> EngineCore:
        core, config = self._cores.get(role), self._config
        if core is not None and core.cache.suits(model.spec):
            return core
        if core is not None and core.scheduler.requests:
            raise ValueError(
                "the model's dtype, device or shape has changed while requests are in flight; wait for them"
            )
        if role == "target":
            self._drop_cores()
            cache = KVCache(model.spec, config.block_size, config.num_blocks)
            core = EngineCore(cache, config.scheduler, config.rule, retries=config.group_idle_blocks is None)
            if config.reserves_all:
                cache.reserve(config.num_blocks, min(config.scheduler.max_batch_size, config.num_blocks), for_good=True)
        else:
            core = EngineCore(KVCache(model.spec), retries=False)
        self._cores[role] = core
        if config.group_idle_blocks is None:
            idle.register(core)
            idle.trim()
        elif role == "target":
            core.cache.pool.soft_limit = config.group_idle_blocks
        return core

    def _speculator(self, core: EngineCore, models: Models, request: Request) -> Speculator | None:
        config, (target, drafter), speculate = self._config, models, request.options.speculate
        if speculate is False:
            return None
        if drafter is None and speculate is None and request.options.is_processed:
            if request.scope.traits.adapts:
                request.scope.note_no_drafts(SEEN_BY_A_PROCESSOR)
            return None
        if drafter is None and speculate != "ngram":
            return speculator_for(core, target, request.scope, speculate, config.draft_tokens)
        key = target.structure, None if drafter is None else drafter.structure
        if key in self._speculators:
            return self._speculators[key]
        if drafter is None:
            self._speculators[key] = speculator_for(core, target, request.scope, speculate, config.draft_tokens)
        else:
            proposer = DraftModel(drafter, self._core("draft", drafter), target)
            proposer.cost = config.draft_cost or proposer.cost
            self._speculators[key] = FixedSpeculator(
                proposer, target.spec.device, config.draft_tokens, config.rule.name
            )
        return self._speculators[key]

    def _take(self, state: RequestState, core: EngineCore) -> Piece | None:
        request = state.request
        if request.error is not None:
            raise request.error
        if request.unsampled is not None:
            core.scheduler.prefixes.leave(request)  # its processors may write to the weights
            state.process(core.rule)
            if self._reload is not None and (model := self._reload().target) is not request.model:
                self._core("target", model).rebind(request, model, request.scope)
            self._watch.accept_changes(state)
        return state.take()

    def _pass_on(self, state: RequestState, next_piece: Callable[[], Piece | None]) -> None:
        """What goes wrong with one request's processors, text or result is that request's alone."""
        try:
            piece = next_piece()
            result = state.result(piece.finish_reason) if piece is not None and piece.finish_reason else None
            if result is not None and state.request.scheduling.last_step:
                self._watch.check_values(state)
        except BaseException as error:  # `tokenizers` panics with one that is no Exception
            if isinstance(error, WeightsChanged):
                self._cores["target"].scheduler.prefixes.forget()
            self._fail(state, error)
            return
        if piece is None:
            return
        if result is None:
            self._deliver(state.job, piece, None)
        else:
            self._end(state, piece, result)

    def _fail(self, state: RequestState, error: BaseException) -> None:
        self._end(state, error_piece(state.job.id, error), error)

    def _end(self, state: RequestState, piece: Piece, outcome: Result | BaseException | None) -> None:
        """The caller is told last, so that it finds the blocks free, and may then change the model."""
        del self.states[state.job.id], self._by_request[state.request]
        if (core := self._cores.get("target")) is not None:
            core.abort([state.request])
        state.request.unbind()
        if not self.states:
            self._trim()
        self._deliver(state.job, piece, outcome)

    def _trim(self) -> None:
        """Give back idle memory. The ranks of a group must keep the same prefixes, so they shrink to an agreed size."""
        self._speculators = {}
        self._watch.forget()
        if (blocks := self._config.group_idle_blocks) is None:
            return idle.trim()
        for core in self._cores.values():
            core.in_turn(partial(core.cache.shrink, blocks))
            core.runner.buckets.shrink(idle.limit() // 4)

    def _deliver(self, job: Job, piece: Piece, outcome: Result | BaseException | None) -> None:
        if self._send is not None:
            self._send(piece)
        job._deliver(None if piece.error else piece, outcome)

"""The generation loop under the decorator and the engine: schedule, draft, run a step, hand out its tokens."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.protocol import Model
from graphswitch.ops import Reasoning
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.scope import Scope, innermost

from .bytes_read import count_bytes_read
from .kv.kv_cache import KVCache, Query
from .model_runner import ModelRunner
from .prompt_logprobs import collect_prompt_logprobs
from .request import FOREVER, Request
from .sampler import rule_for, take_tokens, update_requests
from .scheduler import Scheduler, SchedulerConfig
from .speculation import AcceptanceRule, DraftingStep, Speculator
from .step import TokensOnlyOutput

T = TypeVar("T")


class EngineCore:
    """The scheduler and the model runner of one model. Threads that call it take turns, first come first served.

    A *plan* maps each request in a step to the number of its tokens to compute, as vLLM's `num_scheduled_tokens` does.

    A request that fails ends alone, with its `error` set. After an interruption at any point, such as Ctrl-C, the
    other requests are as they were before the step.

    Attributes:
        retries: if a step of several calls fails, each runs alone next, and only one that fails again is ended.
        auto_speculator: shared by the requests that draft in `auto`. `drafts/choice.py` makes it.
    """

    def __init__(
        self,
        cache: KVCache,
        config: SchedulerConfig = SchedulerConfig(),  # noqa: B008
        rule: AcceptanceRule = AcceptanceRule(),  # noqa: B008
        retries: bool = True,
    ) -> None:
        self.cache, self.rule, self.retries = cache, rule, retries
        self.scheduler, self.runner = Scheduler(cache, config), ModelRunner(cache)
        self.weight_bytes = 0
        self.auto_speculator: Speculator | None = None
        self._gate, self._lock = threading.RLock(), threading.Lock()
        self._turn_of: int | None = None
        self._allowance: int | None = None
        self._is_stepping = False

    def add(self, requests: Sequence[Request], prefix_cache: bool = False, values: bytes | None = None) -> None:
        """Take requests that are bound to one model. With `prefix_cache`, they take and leave prefixes.

        That needs the model's `values`. Unless they are given, short prompts are spared the time that reading takes.
        """

        def add() -> None:
            if self._is_stepping:
                raise RuntimeError("a kernel cannot generate with the model whose step it is part of")
            if prefix_cache:
                self.scheduler.prefixes.enrol(requests, values)
            for request in requests:
                self.scheduler.add(request)

        self.weight_bytes = requests[0].model.weight_bytes
        self.in_turn(add)

    def abort(self, requests: Iterable[Request]) -> None:
        """Take requests out, whether or not they have ended or are still here, and give back what they took."""

        def abort() -> None:
            for request in requests:
                self.scheduler.remove(request)
                if request.speculator is not None:
                    request.speculator.forget(request)

        self.in_turn(abort)

    def rebind(self, request: Request, model: Model, scope: Scope) -> None:
        """From its next token on, a paused request runs on that model or in that scope."""
        self.scheduler.prefixes.check(request.bind(model, scope))

    def step(self) -> list[Request]:
        """Returns the requests that have moved on, or failed."""
        return self.in_turn(self._step)

    def logits(self, model: Model, hidden: Tensor, is_rounded: bool = False) -> Tensor:
        """The output layer of a built-in model. Call it in the core's turn."""
        logits: Tensor = self.runner.run(
            model, lambda forward, _: forward.rounded_logits(hidden) if is_rounded else forward.logits(hidden)
        )
        return logits

    def warm_up(self, model: Model, max_rows: int, max_length: int, drafts: int = 0) -> None:
        """Size the cache, and compile and capture in the current scope's mode."""

        def warm_up() -> None:
            # Growth moves the cache and so drops every capture, which is why it comes first.
            self.cache.reserve(max_rows * ceil_div(max_length, self.cache.block_size), max_rows + drafts)
            with_drafts = min(max_rows * (1 + drafts), max_rows + 2 * drafts)  # more seldom pay in a larger batch
            max_tokens = min(self.scheduler.config.max_prefill_tokens + max_rows, max_rows * max_length)
            self.runner.make_room(with_drafts)
            self.runner.warm_up(model, max_rows, max_length, rule_for((), self.rule), max_tokens)
            if drafts:
                self.runner.warm_up(model, with_drafts, max_length, self.rule)

        self.weight_bytes = model.weight_bytes
        self.in_turn(warm_up)

    def in_turn(self, work: Callable[[], T]) -> T:
        """Run something that uses the cache or the runner. What it sets in its context is gone afterwards."""
        if self._turn_of == (thread := threading.get_ident()):
            return work()
        try:
            # A second lock makes the first one fair: a thread cannot take it again ahead of a waiter.
            self._gate.acquire()
            with self._lock:
                try:
                    self._turn_of = thread
                    self._gate.release()
                    return contextvars.copy_context().run(_without_gradients, work)
                except BaseException:
                    self.scheduler.repair()
                    raise
                finally:
                    self._turn_of, self._is_stepping = None, False
        except BaseException:
            with suppress(RuntimeError):
                self._gate.release()
            raise

    def idle_bytes(self) -> int:
        return self.cache.spare_bytes() + self.runner.buckets.nbytes + self.cache.logits.nbytes

    def shrink(self, allowance: int) -> None:
        """The cache comes first. Then come the captures, which go if the cache moves, and then prefixes' logits."""

        def shrink() -> None:
            version = self.cache.version
            self.cache.shrink(spare_blocks)
            if self.cache.version is version:
                self.runner.buckets.shrink(allowance - self.cache.spare_bytes())
            else:
                self.runner.buckets.clear()
            self.cache.logits.shrink(allowance - self.cache.spare_bytes() - self.runner.buckets.nbytes)

        self._allowance = allowance
        spare_blocks = self.cache.allow(allowance)
        if self.idle_bytes() > allowance and self._turn_of != threading.get_ident():
            self.in_turn(shrink)

    def free(self) -> None:
        def free() -> None:
            self.cache.forget_prefixes()
            self.cache.shrink(spare_blocks=0)
            self.runner.buckets.clear()

        self.cache.unreserve()
        if self._turn_of != threading.get_ident():
            self.in_turn(free)

    def _step(self) -> list[Request]:
        finished = [request for request in self.scheduler.running if request.finish]
        self.abort([request for request in finished if not request.options.holds_blocks])
        try:
            plan = self.scheduler.schedule()
        except MemoryError as error:
            return self._fail(self.scheduler.largest_call(), error)
        before = [(request, request.checkpoint()) for request in plan]
        self._is_stepping = True
        try:
            if plan:
                self._run(plan)
        except BaseException as error:
            for request, checkpoint in before:
                request.restore(checkpoint)
            if not isinstance(error, Exception):
                raise
            if not self.retries or len({request.scope for request in plan}) == 1:
                return self._fail(list(plan), error)
            for request in plan:
                request.scheduling.runs_alone = True
            self.scheduler.repair()
            return []
        self._is_stepping = False
        for request in plan:
            request.scheduling.runs_alone = False
            self.scheduler.prefixes.publish(request)
        return list(plan)

    def _run(self, plan: dict[Request, int]) -> None:
        first, *others = dict.fromkeys(request.scope for request in plan)
        scope = first.child()
        if others:
            scope.report_to(report for other in others for report in other.reports)
        innermost.set(scope)
        _check_lengths(plan)
        captures = scope.report.captures
        speculators = self._draft(plan)
        began, rows = time.perf_counter(), sum(count + len(request.drafts) for request, count in plan.items())
        if self.cache.windows or self.cache.states:
            self.cache.prepare([Query(request.kv, count, len(request.drafts)) for request, count in plan.items()])
        rule, model = rule_for(list(plan), self.rule), next(iter(plan)).model
        count_bytes_read(plan, rows)
        output = self.runner.execute(plan, rule, rule is None and self._can_run_ahead(plan))
        was_replayed = self.runner.has_replayed
        if isinstance(output, TokensOnlyOutput):
            take_tokens(output)
        else:
            update_requests(output)
            for request in plan:
                if request.collected.prompt_logprobs is not None:
                    collect_prompt_logprobs(request, self.scheduler.prefixes, partial(self.logits, model))
        if was_replayed:
            for speculator in speculators:
                speculator.note_time(rows, time.perf_counter() - began)
        if scope.report.captures > captures and self._allowance is not None:  # a core may never be idle
            self.runner.buckets.shrink(self._allowance, spared=1)

    def _can_run_ahead(self, plan: dict[Request, int]) -> bool:
        """Whether the next step will be the same again, as far as can be told. If so, it gets its blocks now.

        The runner may still decline. Each block is then one that its request needs for its next token anyway.
        """
        if not self.runner.is_async_device or len(plan) < len(self.scheduler.running):
            return False
        first = next(iter(plan))
        spec, scope = first.model.spec, first.scope
        is_watched = scope.audit or (scope.interceptor and not scope.traits.compiles)  # `graph` always has one
        if is_watched or not spec.is_built_in or spec.is_sharded:
            return False
        return (
            all(map(_needs_no_host, plan))
            and any(request.tokens_left > 1 for request in plan)
            and max(len(request.tokens) for request in plan) < (spec.max_positions or FOREVER)
            and all(self.scheduler.reserve_drafts(request, 1) > 0 for request in plan)
        )

    def _draft(self, plan: dict[Request, int]) -> Iterable[Speculator]:
        """Returns the speculators that were asked."""
        by_speculator: dict[Speculator, list[Request]] = {}
        for request in plan:
            if request.speculator is not None and request.is_decoding and request.reasoning != Reasoning.ENDING:
                by_speculator.setdefault(request.speculator, []).append(request)
        if by_speculator:
            tokens = sum(plan.values())
            has_prompts = bool(self.scheduler.waiting) or not all(request.is_decoding for request in plan)
            for speculator, requests in by_speculator.items():
                speculator.draft(DraftingStep(requests, tokens, has_prompts, self._reserve_drafts))
        return by_speculator

    def _reserve_drafts(self, request: Request, count: int) -> int:
        count = min(count, (request.model.spec.max_positions or FOREVER) - len(request.tokens))
        return self.scheduler.reserve_drafts(request, count) if count > 0 else 0

    def _fail(self, requests: list[Request], error: Exception) -> list[Request]:
        self._is_stepping = False
        self.scheduler.repair()
        for request in requests:
            request.error = error
        self.abort(requests)
        return requests


def _check_lengths(requests: Iterable[Request]) -> None:
    """It is checked here because a GPU's kernels cannot raise."""
    for request in requests:
        length, limit = len(request.tokens), request.model.spec.max_positions
        if limit is not None and length > limit:
            raise IndexError(f"a row has {length:,} tokens but the model's context is {limit:,}; ask for fewer")


def _needs_no_host(request: Request) -> bool:
    """Whether a request can go from one decode step to the next with no work on the host."""
    is_plain = request.keeps_only_tokens and request.matcher is None and request.speculator is None
    return is_plain and request.options.runs_ahead and request.is_decoding


def _without_gradients(work: Callable[[], T]) -> T:
    """Steps see one grad mode and one kind of tensor, so that one compile serves every caller."""
    if not torch.is_inference_mode_enabled() and not torch.is_grad_enabled():
        return work()
    with outside_inference_mode(), torch.no_grad():
        return work()

"""The generation loop under the decorator and the engine: schedule, draft, run a step, hand out its tokens."""

import contextvars
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.loaded import LoadedModel
from graphswitch.ops import Reasoning
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.scope import Scope, innermost

from .kv.kv_cache import KVCache
from .model_runner import ModelRunner
from .prompt_scores import score_prompts
from .request import FOREVER, Request
from .sampler import rule_for, take_tokens, update_requests
from .scheduler import Scheduler, SchedulerConfig
from .speculation import AcceptanceRule, Speculator
from .step import TokensOnlyOutput

T = TypeVar("T")


class EngineCore:
    """The scheduler and the model runner of one model. Threads that call it take turns, first come first served.

    A *plan* maps each request in a step to the number of its tokens to compute, as vLLM's `num_scheduled_tokens` does.

    A request that fails ends alone, with its `error` set. After an interruption at any point, such as Ctrl-C, the
    other requests are as they were before the step.

    Attributes:
        retries: if a step of several calls fails, each runs alone next, and only one that fails again is ended.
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

    def rebind(self, request: Request, model: LoadedModel, scope: Scope) -> None:
        """From its next token on, a paused request runs on that model or in that scope."""
        self.scheduler.prefixes.check(request.bind(model, scope))

    def step(self) -> list[Request]:
        """Returns the requests that have moved on, or failed."""
        return self.in_turn(self._step)

    def warm_up(self, model: LoadedModel, most_rows: int, longest: int, drafts: int = 0) -> None:
        """Size the cache, and compile and capture in the current scope's mode."""

        def warm_up() -> None:
            # Growth moves the cache and so drops every capture, which is why it comes first.
            self.cache.reserve(most_rows * ceil_div(longest, self.cache.block_size), most_rows + drafts)
            with_drafts = min(most_rows * (1 + drafts), most_rows + 2 * drafts)  # more seldom pay in a larger batch
            most_tokens = min(self.scheduler.config.max_prefill_tokens + most_rows, most_rows * longest)
            self.runner.make_room(with_drafts)
            self.runner.warm_up(model, most_rows, longest, self.rule if self.rule.one_step_stop else None, most_tokens)
            if drafts:
                self.runner.warm_up(model, with_drafts, longest, self.rule)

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
        return self.cache.spare_bytes() + self.runner.buckets.nbytes

    def shrink(self, allowance: int) -> None:
        """The cache may keep three quarters of the allowance. Recordings get the rest, and go if the cache moves."""
        self._allowance = allowance
        blocks = self.cache.allow(allowance * 3 // 4)
        if self.idle_bytes() > allowance and self._turn_of != threading.get_ident():
            self.in_turn(partial(self._shrink, blocks, allowance))

    def free(self) -> None:
        self.cache.unreserve()
        if self._turn_of != threading.get_ident():
            self.in_turn(partial(self._shrink, 0, -1))

    def _shrink(self, blocks: int, allowance: int) -> None:
        version = self.cache.version
        if allowance < 0:
            self.cache.forget_prefixes()
        self.cache.shrink(blocks)
        self.runner.buckets.shrink(allowance - self.cache.spare_bytes() if self.cache.version is version else -1)

    def _step(self) -> list[Request]:
        self.abort([request for request in self.scheduler.running if request.finish and not request.holds_blocks])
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
                request.runs_alone = True
            self.scheduler.repair()
            return []
        self._is_stepping = False
        for request in plan:
            request.runs_alone = False
            self.scheduler.prefixes.publish(request)
        return list(plan)

    def _run(self, plan: dict[Request, int]) -> None:
        lead, *others = dict.fromkeys(request.scope for request in plan)
        innermost.set(scope := Scope(lead.mode, lead.strict, lead))
        scope.interceptor = lead.interceptor
        if others:
            scope.report_to(report for other in others for report in other.reports)
        self._draft(plan)
        if self.cache.windows or self.cache.states:
            for request, count in plan.items():
                self.cache.prepare(request, count)
        captures = scope.report.captures
        rule, model = rule_for(list(plan), self.rule), next(iter(plan)).model
        output = self.runner.execute(plan, rule, rule is None and self._can_run_ahead(plan))
        if isinstance(output, TokensOnlyOutput):
            take_tokens(output)
        else:
            score_prompts(output, lambda hidden: self.runner.run(model, lambda forward, _: forward.logits(hidden)))
            update_requests(output)
        if scope.report.captures > captures and self._allowance is not None:  # a core may never be idle
            self.runner.buckets.shrink(self._allowance, spared=1)

    def _can_run_ahead(self, plan: dict[Request, int]) -> bool:
        """Whether the next step will be the same again, as far as can be told. If so, it gets its blocks now.

        The runner may still decline. Each block is then one that its request needs for its next token anyway.
        """
        if not self.runner.is_async_device or len(plan) < len(self.scheduler.running):
            return False
        lead = next(iter(plan))
        decoder = lead.model.decoder
        if (
            lead.scope.audit
            or lead.scope.interceptor
            or decoder.foreign is not None
            or decoder.layers[0].group is not None
        ):
            return False
        return (
            all(
                r.runs_ahead and r.is_decoding and r.keeps_only_tokens and not (r.matcher or r.speculator) for r in plan
            )
            and any(len(r.tokens) + 1 - r.prompt_len < r.settings.max_new_tokens for r in plan)
            and max(len(r.tokens) for r in plan) < (decoder.most_positions or FOREVER)
            and all(self.scheduler.reserve_drafts(r, 1) > 0 for r in plan)
        )

    def _draft(self, plan: dict[Request, int]) -> None:
        counts: dict[Speculator, dict[Request, int]] = {}
        step_tokens = sum(plan.values())
        for request in plan:
            if (most := request.model.decoder.most_positions) is not None and len(request.tokens) > most:
                raise IndexError(  # a GPU's kernels cannot raise
                    f"a row has {len(request.tokens):,} tokens but the model's context is {most:,}; ask for fewer"
                )
            if request.speculator is not None and request.is_decoding and request.reasoning != Reasoning.ENDING:
                count = request.speculator.wanted(request, step_tokens)
                count = count if most is None else min(count, most - len(request.tokens))
                if count > 0 and (count := self.scheduler.reserve_drafts(request, count)):
                    counts.setdefault(request.speculator, {})[request] = count
        for speculator, wanted in counts.items():
            for request, drafts in speculator.proposer.propose(wanted).items():
                request.drafts = (
                    drafts if request.matcher is None else request.matcher.allowed_of(request.output, drafts)
                )

    def _fail(self, requests: list[Request], error: Exception) -> list[Request]:
        self._is_stepping = False
        self.scheduler.repair()
        for request in requests:
            request.error = error
        self.abort(requests)
        return requests


def _without_gradients(work: Callable[[], T]) -> T:
    """Steps see one grad mode and one kind of tensor, so that one compile serves every caller."""
    if not torch.is_inference_mode_enabled() and not torch.is_grad_enabled():
        return work()
    with outside_inference_mode(), torch.no_grad():
        return work()

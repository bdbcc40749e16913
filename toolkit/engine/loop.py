"""The generation loop: schedule, draft, run a step, hand out its tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphswitch.graphs.runner import Runner
from graphswitch.models.parts import Decoder
from graphswitch.ops import Finish, Reasoning
from graphswitch.ops.scope import active_scope

from .batch import build_batch
from .driver import Driver
from .kv_cache import KVCache
from .request import Request
from .scheduler import Policy, Scheduler
from .speculation import Speculator, Verification
from .step import Stepped
from .stepper import Process, Stepper

IN_STEP = Policy(in_step=True)
_EXACT = Verification()


class Progress(NamedTuple):
    """What a step did for one request, and where that is in its results."""

    request: Request
    rows: slice  # of the logits and scores: one for each new token
    tokens: slice  # of the hidden states: one for each token that is now computed


class Emitted(NamedTuple):
    """What the newest tokens were picked from, one row each."""

    logits: Tensor
    scores: Tensor


class Loop:
    """Drives requests through a decoder. Several loops may share a cache and a runner; each has one user at a time.

    Attributes:
        stepped: the last step's results. The next may overwrite them.
    """

    stepped: Stepped

    def __init__(
        self,
        decoder: Decoder,
        cache: KVCache,
        runner: Runner,
        policy: Policy = IN_STEP,
        speculator: Speculator | None = None,
        verification: Verification = _EXACT,
    ) -> None:
        self.scheduler = Scheduler(cache.pool, cache.block_size, policy, decoder.stretches_from)
        self._device = decoder.device
        self._context = decoder.most_positions
        self._block_size = cache.block_size
        self._stepper = Stepper(Driver(decoder, cache, runner))
        self._speculator, self._verification, self._in_step = speculator, verification, policy.in_step
        self._mirrored: list[tuple[Request, int, int]] = []  # each row of the batch: request, query length, blocks
        self._emitted_rows = 0

    @property
    def running(self) -> list[Request]:
        return self.scheduler.running

    def submit(self, request: Request) -> None:
        self.scheduler.add(request)

    def remove(self, request: Request) -> None:
        self.scheduler.remove(request)
        if self._speculator is not None:
            self._speculator.forget(request)

    def replace_last_token(self, request: Request, token: int) -> None:
        """Feed the model this token instead of the one that was picked."""
        request.tokens[-1] = token
        if self._mirrored:
            row = [mirrored for mirrored, _, _ in self._mirrored].index(request)
            self._stepper.batch.history[row, len(request.tokens) - 1] = token

    def rewrite(self, request: Request, start: int, tokens: list[int]) -> None:
        """Replace a request's tokens from `start` on. Its blocks must not be shared."""
        request.tokens[start:], request.computed, self._mirrored = tokens, min(request.computed, start), []

    def close(self) -> None:
        self._mirrored = []
        self._stepper.close()
        for request in [*self.running, *self.scheduler.waiting]:
            self.remove(request)
        if self._speculator is not None:
            self._speculator.source.close()

    def advance(self, process: Process | None = None) -> None:
        """For a loop that is in step: go on until every running request has new tokens."""
        while not any(progress.rows.stop > progress.rows.start for progress in self.step(process)):
            pass

    def emitted(self, rows: slice | None = None) -> Emitted:
        """Copies of the logits and scores from the last `advance`."""
        rows = rows or slice(self._emitted_rows)
        return Emitted(self.stepped.logits[rows].clone(), self.stepped.scores[rows].clone())

    def step(self, process: Process | None = None) -> list[Progress]:
        """Run one step, and retire the requests that finish in it.

        `process` may change the logits between the penalties and the temperature. No lock is held while it runs.
        """
        # Steps see one grad mode and one kind of tensor, so that one compile serves every caller.
        if torch.is_inference_mode_enabled() or torch.is_grad_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self.step(process)
        plan = self.scheduler.schedule()
        if self._speculator is not None:
            self._draft(self._speculator, plan)
        verifies = self._verification.one_step_stop or any(r.drafts or r.is_reasoning for r in plan)
        self._load(plan)
        self._mirrored = []
        emits = any(count == request.pending for request, count in plan.items())
        self.stepped = self._stepper.step(
            tokens=sum(plan.values()) + sum(len(request.drafts) for request in plan),
            is_decode=max(plan.values()) == 1 and (emits or not self._in_step),
            process=process if emits else None,
            verification=self._verification if verifies else None,
        )
        return self._hand_out(plan)

    def _draft(self, speculator: Speculator, plan: dict[Request, int]) -> None:
        counts, step_tokens = {}, sum(plan.values())
        for request in plan:
            request.drafts = []
            if request.is_decoding and request.reasoning != Reasoning.ENDING:
                count = speculator.wanted(request, step_tokens)
                count = count if self._context is None else min(count, self._context - len(request.tokens))
                if count > 0 and (count := self.scheduler.reserve_drafts(request, count)):
                    counts[request] = count
        for request, drafts in speculator.source.draft(counts).items() if counts else ():
            request.drafts = drafts

    def _load(self, plan: dict[Request, int]) -> None:
        """Keep the last step's batch, if the state update left it just as this step needs it."""
        wanted = [(request, count, len(request.blocks)) for request, count in plan.items() if not request.drafts]
        longest = max(len(request.tokens) for request in plan)
        if self._context is not None and longest > self._context:  # a GPU's kernels cannot raise
            raise IndexError(
                f"a row has {longest:,} tokens but the model's context is {self._context:,}; ask for fewer"
            )
        if len(wanted) < len(plan) or wanted != self._mirrored or longest >= self._stepper.batch.history.shape[1]:
            self._stepper.load(build_batch(list(plan), list(plan.values()), self._block_size, self._device))

    def _hand_out(self, plan: dict[Request, int]) -> list[Progress]:
        """Copy the step's tokens and flags from the batch to its requests."""
        batch, counts = self._stepper.batch, None if self.stepped.counts is None else self.stepped.counts.tolist()
        tokens, flags = self.stepped.tokens.tolist(), batch.finish.tolist()
        statuses = [] if counts is None else batch.reasoning.tolist()
        progress, row, start = [], 0, 0
        for request, query in plan.items():
            if counts is None:
                new = tokens[row : row + (query == request.pending)]
                self._mirrored.append((request, request.pending + len(new) - query, len(request.blocks)))
            else:
                new, request.reasoning = tokens[row][: counts[row]], Reasoning(statuses[row])
            drafts, further = len(request.drafts), max(len(new) - 1, 0)
            request.tokens += new
            request.computed += query + further
            progress.append(Progress(request, slice(row, row + len(new)), slice(start, start + query + further)))
            if self._speculator is not None and new:
                self._judge(self._speculator, request, new, flags[row] != Finish.RUNNING)
            if self.scheduler.prefixes is not None:
                self.scheduler.prefixes.publish(request)
            if flags[row] != Finish.RUNNING:
                request.finish = Finish(flags[row])
                self.remove(request)
            self._emitted_rows, row, start = row + len(new), row + 1 + drafts, start + query + drafts
        return progress

    def _judge(self, speculator: Speculator, request: Request, new: list[int], has_finished: bool) -> None:
        """Tell the speculator and the report how many of the request's drafts were accepted."""
        ends_on_a_draft = has_finished and request.drafts[: len(new)] == new
        accepted = len(new) - 1 + ends_on_a_draft
        speculator.learn(request, accepted)
        if request.drafts and (scope := active_scope()) is not None:
            scope.count("drafted", accepted if ends_on_a_draft else len(request.drafts))
            scope.count("accepted", accepted)
        request.drafts = []

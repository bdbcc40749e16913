"""From a step's results to its requests, directly or through their client's logits processors."""

import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from graphswitch.models.step import Output
from graphswitch.ops import Finish, Reasoning

from .input_batch import InputBatch, Layout
from .request import Request
from .speculation import AcceptanceRule
from .step import ModelRunnerOutput, TokensOnlyOutput, penalise, sample


def update_requests(output: ModelRunnerOutput) -> None:
    """Copy a step's tokens and flags to its requests, and whatever else they keep."""
    batch, counts = output.batch, None if output.counts is None else output.counts.tolist()
    tokens, flags, now = output.tokens.tolist(), batch.finish.tolist(), time.perf_counter()
    statuses = [] if counts is None else batch.reasoning.tolist()
    row = start = 0
    picks: list[tuple[Request, int, int, int]] = []  # with a token's place in it, the row of its scores, and its id
    for request, query in output.plan.items():
        drafts, emits = len(request.drafts), query == request.pending
        new = tokens[row : row + emits] if counts is None else tokens[row][: counts[row]]
        computed = query + max(len(new) - 1, 0)
        if emits and request.is_processed and request.unsampled is None:  # its last token counts once it is sampled
            new, computed = [], query - 1
            hidden, logits = output.hidden[start + computed : start + query + drafts], output.logits[row:][: 1 + drafts]
            request.unsampled = Output(hidden.clone(), logits.clone())
        if request.hidden is not None:
            request.hidden.append((request.computed, output.hidden[start : start + computed].clone()))
        for kept, rows in ((request.logits, output.logits), (request.scores, output.scores)):
            if kept is not None:
                kept += rows[row : row + len(new)].clone()
        if request.settings.refuses_nan:
            picks += ((request, len(request.tokens) + i, row + i, max(token, 0)) for i, token in enumerate(new))
        request.tokens += new
        request.computed += computed
        if new:
            request.finish = Finish(flags[row])
            request.reasoning = Reasoning(statuses[row]) if statuses else request.reasoning
            _count(request, new, now)
            request.drafts, request.unsampled = [], None
        row, start = row + 1 + drafts, start + query + drafts
    if picks:
        _refuse_nan(picks, output.scores)
    if output.logits.is_cuda and any(r.unsampled or r.logits or r.scores for r in output.plan):
        torch.cuda.current_stream(output.logits.device).synchronize()  # their clients may be on other streams


def take_tokens(output: TokensOnlyOutput) -> None:
    """As `update_requests`. This is the one place where such a step waits for the device."""
    outcomes, now = output.outcomes.wait().tolist(), time.perf_counter()
    for (request, query), row in zip(output.plan.items(), output.rows, strict=True):
        request.computed += query
        if not request.pending:
            token, flag, is_void = outcomes[row]
            if is_void and request.settings.refuses_nan:
                token, flag = -1, Finish.NO_VALID_TOKEN
            request.tokens.append(token)
            request.finish = Finish(flag)
            _count(request, [token], now)


def _refuse_nan(picks: Sequence[tuple[Request, int, int, int]], scores: Tensor) -> None:
    """Greedy decoding picks NaN, or a token when all are ruled out. That ends as a draw from nothing does."""
    _, _, rows, ids = zip(*picks, strict=True)
    picked = scores[rows, ids] if scores.is_cuda else scores.numpy()[rows, ids]
    for (request, place, _, _), score in zip(picks, picked.tolist(), strict=True):
        if math.isnan(score) or (score == -math.inf and not request.settings.temperature):
            request.tokens[place], request.finish = -1, Finish.NO_VALID_TOKEN


def _count(request: Request, new: list[int], now: float) -> None:
    """Tell the speculator and the reports."""
    if request.speculator is not None:
        ends_on_a_draft = bool(request.finish) and request.drafts[: len(new)] == new
        accepted = len(new) - 1 + ends_on_a_draft
        request.speculator.learn(request, accepted)
        if request.drafts:
            request.scope.count("drafted", accepted if ends_on_a_draft else len(request.drafts))
            request.scope.count("accepted", accepted)
    if request.last_token_time is not None:
        for report in request.scope.reports:
            report._note_tokens(
                len(new), len(request.tokens) - len(new) == request.prompt_len, request.last_token_time, now
            )
        request.last_token_time = now


def rule_for(requests: Sequence[Request], rule: AcceptanceRule) -> AcceptanceRule | None:
    """None if there is nothing to check, and the plain state update will do."""
    return rule if rule.one_step_stop or any(r.drafts or r.is_reasoning for r in requests) else None


class Sampler:
    """Does the second half of a step for processed requests, in their client's thread, while the core goes on."""

    def __init__(self, requests: Sequence[Request], rule: AcceptanceRule) -> None:
        self._requests, self._rule = requests, rule
        self._batch: InputBatch | None = None

    def sample(self, process: Callable[[Tensor], Tensor]) -> None:
        """`process` may change the logits [rows, vocab] between the penalties and the temperature."""
        requests, rule = self._requests, rule_for(self._requests, self._rule)
        outputs = [request.unsampled for request in requests if request.unsampled is not None]
        hidden, logits = outputs[0] if len(outputs) == 1 else map(torch.cat, zip(*outputs, strict=True))
        if self._batch is None or not self._batch.layout.serves(Layout.of(requests)):
            self._batch = InputBatch(Layout.of(requests), logits.device)
        plan = dict.fromkeys(requests, 1)
        batch = self._batch.load(plan, len(logits))
        processed = process(penalise(logits, batch))
        if not isinstance(processed, Tensor) or processed.ndim != 2 or len(processed) != len(logits):
            found = list(processed.shape) if isinstance(processed, Tensor) else type(processed).__name__
            raise ValueError(f"a logits processor must return scores [{len(logits)}, vocab], not {found}")
        update_requests(
            ModelRunnerOutput(plan, batch, hidden, logits, *sample(processed.detach().float(), batch, rule))
        )

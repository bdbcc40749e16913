"""From a step's results to its requests, directly or through their client's logits processors."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphswitch.models.step import Output
from graphswitch.ops import Finish, Reasoning

from .input_batch import InputBatch, Layout
from .request import Request
from .speculation import AcceptanceRule
from .step import ModelRunnerOutput, TokensOnlyOutput, penalise, sample

LogitsProcessor = Callable[[Any, Tensor], Tensor]
"""From input_ids [rows, tokens] and scores [rows, vocab] to scores, as in transformers."""


class _Pick(NamedTuple):
    """A new token whose score is still to be checked."""

    request: Request
    place: int  # among the request's tokens
    row: int  # of the scores
    token: int


def update_requests(output: ModelRunnerOutput) -> None:
    """Copy a step's tokens and flags to its requests, and whatever else they collect."""
    (hidden, logits), sampled = output.forward, output.sampled
    tokens, flags, now = sampled.tokens.tolist(), output.batch.finish.tolist(), time.perf_counter()
    counts = None if sampled.counts is None else sampled.counts.tolist()
    reasoning = None if sampled.counts is None else output.batch.reasoning.tolist()
    picks: list[_Pick] = []
    row = start = 0  # the request's first row, and its first packed token
    for request, query in output.plan.items():
        drafts, collected = len(request.drafts), request.collected
        new: list[int]
        if query < request.pending:  # a chunk of its prompt
            new, computed = [], query
        elif request.options.is_processed and request.unsampled is None:
            new, computed = [], query - 1  # its last token counts as computed once the client has sampled from it
            own_hidden, own_logits = hidden[start + computed : start + query + drafts], logits[row : row + 1 + drafts]
            request.unsampled = Output(own_hidden.clone(), own_logits.clone())
        else:
            new = [tokens[row]] if counts is None else tokens[row][: counts[row]]
            computed = query + max(len(new) - 1, 0)

        if collected.hidden is not None:
            collected.hidden.append((request.kv.computed, hidden[start : start + computed].clone()))
        if collected.prompt_hidden is not None and request.is_scoring_prompt:
            collected.prompt_hidden.write(request.kv.computed, hidden[start : start + computed])
        if collected.logits is not None:
            collected.logits += logits[row : row + len(new)].clone()
        if collected.scores is not None:
            collected.scores += sampled.scores[row : row + len(new)].clone()
        if request.settings.refuses_nan:
            picks += (_Pick(request, len(request.tokens) + i, row + i, token) for i, token in enumerate(new))

        request.tokens += new
        request.kv.computed += computed
        if new:
            request.finish = Finish(flags[row])
            if reasoning is not None:
                request.reasoning = Reasoning(reasoning[row])
            _count(request, new, now)
            request.drafts, request.unsampled = [], None
        row, start = row + 1 + drafts, start + query + drafts
    if picks:
        _refuse_nan(picks, sampled.scores)
    if logits.is_cuda and any(map(_holds_tensors, output.plan)):
        torch.cuda.current_stream(logits.device).synchronize()  # their clients may be on other streams


def _holds_tensors(request: Request) -> bool:
    collected = request.collected
    return bool(request.unsampled or collected.logits or collected.scores or collected.prompt_hidden)


def take_tokens(output: TokensOnlyOutput) -> None:
    """As `update_requests`. This is the one place where such a step waits for the device."""
    outcomes, now = output.outcomes.wait().tolist(), time.perf_counter()
    for (request, query), row in zip(output.plan.items(), output.rows, strict=True):
        request.kv.computed += query
        if not request.pending:
            token, flag, is_void = outcomes[row]
            if is_void and request.settings.refuses_nan:
                token, flag = -1, Finish.NO_VALID_TOKEN
            request.tokens.append(token)
            request.finish = Finish(flag)
            _count(request, [token], now)


def _refuse_nan(picks: Sequence[_Pick], scores: Tensor) -> None:
    """Greedy decoding picks NaN, or a token when all are ruled out. That ends as a draw from nothing does."""
    rows, ids = [pick.row for pick in picks], [max(pick.token, 0) for pick in picks]
    picked = scores[rows, ids] if scores.is_cuda else scores.numpy()[rows, ids]
    for pick, score in zip(picks, picked.tolist(), strict=True):
        if math.isnan(score) or (score == -math.inf and not pick.request.settings.temperature):
            pick.request.tokens[pick.place], pick.request.finish = -1, Finish.NO_VALID_TOKEN


def _count(request: Request, new: list[int], now: float) -> None:
    """Tell the speculator and the reports."""
    if request.speculator is not None:
        ends_on_a_draft = bool(request.finish) and request.drafts[: len(new)] == new
        accepted = len(new) - 1 + ends_on_a_draft
        request.speculator.learn(request, accepted)
        if request.drafts:
            drafted = accepted if ends_on_a_draft else len(request.drafts)
            request.scope.count_drafts(request.draft_source, drafted, accepted)
    if request.last_token_time is not None:
        is_first = len(request.tokens) - len(new) == request.prompt_len
        for report in request.scope.reports:
            report._note_tokens(len(new), is_first, request.last_token_time, now)
        request.last_token_time = now


def rule_for(requests: Sequence[Request], rule: AcceptanceRule) -> AcceptanceRule | None:
    """None if there is nothing to check, and the plain state update will do."""
    is_needed = rule.one_step_stop or any(request.drafts or request.is_reasoning for request in requests)
    return rule if is_needed else None


class Sampler:
    """Does the second half of a step for processed requests, in their client's thread, while the core goes on."""

    def __init__(self, requests: Sequence[Request], rule: AcceptanceRule) -> None:
        self._requests, self._rule = requests, rule
        self._batch: InputBatch | None = None

    def sample(self, input_ids: Tensor, processor: LogitsProcessor) -> None:
        """The processor runs between the penalties and the temperature. Only a lone request may have drafts."""
        requests = self._requests
        outputs = [request.unsampled for request in requests if request.unsampled is not None]
        output = outputs[0] if len(outputs) == 1 else Output._make(map(torch.cat, zip(*outputs, strict=True)))
        layout = Layout.of(requests)
        if self._batch is None or not self._batch.layout.serves(layout):
            self._batch = InputBatch(layout, output.logits.device)
        plan = dict.fromkeys(requests, 1)
        batch = self._batch.load(plan, len(output.logits))
        scores = penalise(output.logits, batch)
        if drafts := requests[0].drafts:  # each draft's row is processed as the step after it would be
            drafted = torch.cat([input_ids, input_ids.new_tensor([drafts])], dim=1)
            rows = enumerate(scores[:, None], input_ids.shape[1])
            scores = torch.cat([_processed(processor, drafted[:, :width], row) for width, row in rows])
        else:
            scores = _processed(processor, input_ids, scores)
        sampled = sample(scores.detach().float(), batch, rule_for(requests, self._rule))
        update_requests(ModelRunnerOutput(plan, batch, output, sampled))


def _processed(processor: LogitsProcessor, input_ids: Tensor, scores: Tensor) -> Tensor:
    result = processor(input_ids, scores)
    if not isinstance(result, Tensor) or result.ndim != 2 or len(result) != len(scores):
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"a logits processor must return scores [{len(scores)}, vocab], not {found}")
    return result

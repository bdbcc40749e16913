"""Drafts for `auto`: from the text so far where that is likely to repeat, and otherwise by the model's 4-bit copy.

The aim is the most tokens for the time. So a draft is made, and then checked, only while the tokens that it is
expected to give are worth more than its time would give at the best *rate* that this batch can have. Timings steer
this, but no choice here can change a token.
"""

import time
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from graphswitch.core.bytes_read import count_bytes_read
from graphswitch.core.kv.kv_cache import Query
from graphswitch.core.model_runner import ModelRunner
from graphswitch.core.request import Request
from graphswitch.core.speculation import MAX_DRAFTS, DraftingStep
from graphswitch.models.forward.decoder import Forward
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.quantised.draft_copy import bytes_of_copy, weights_to_copy
from graphswitch.ops.runtime.trees import tensors_in

from .costs import StepCosts
from .proposers import NGRAM_PRIORS, PromptLookup
from .self_drafter import SelfDrafter

_MAX_HINTS = 5
_MARGINS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)  # the edges of the kinds of the copy's drafts
_SELF_PRIORS = (0.4, 0.5, 0.6, 0.75, 0.9, 0.98, 0.995, 0.88)
_ANY_MARGIN = len(_MARGINS) + 1  # the kind that every draft of the copy counts in too
_MIN_GAIN = 1.1  # over plain steps, below which the copy does not draft
_MIN_NGRAM_GAIN = 0.1  # of the step's tokens, since a step of another size may first have to be captured
_MIN_ROW_COST = 0.015  # in plain steps: what a row costs at least, whatever the timings' noise says
_POOR = 0.6  # a share of accepted drafts
_LOOKAHEAD = 3  # drafts; a dear row may be followed by cheap ones, which fill its tile


class _Acceptance:
    """How often each kind of draft has been the model's token. Old evidence fades."""

    def __init__(self, priors: Sequence[float], prior_weight: float, fade: float) -> None:
        self._priors, self._prior_weight, self._fade = priors, prior_weight, fade
        self._accepted, self._judged = [0.0] * len(priors), [0.0] * len(priors)

    def chance(self, kind: int) -> float:
        accepted = self._accepted[kind] + self._prior_weight * self._priors[kind]
        return accepted / (self._judged[kind] + self._prior_weight)

    def note(self, kind: int, is_accepted: bool) -> None:
        self._accepted[kind] = self._accepted[kind] * self._fade + is_accepted
        self._judged[kind] = self._judged[kind] * self._fade + 1

    def fade(self) -> None:
        self._accepted = [count * self._fade for count in self._accepted]
        self._judged = [count * self._fade for count in self._judged]


class _Guess(NamedTuple):
    token: int
    kind: int


@dataclass
class _Guesses:
    """What was guessed of a request's tokens from `start` on. A guess is judged even if it was not worth checking."""

    ngram_acceptance: _Acceptance = field(default_factory=lambda: _Acceptance(NGRAM_PRIORS, 4, 0.95))
    hint_acceptance: _Acceptance = field(default_factory=lambda: _Acceptance(NGRAM_PRIORS, 8, 0.97))
    start: int = 0
    ngram: list[_Guess] = field(default_factory=list)
    own: list[_Guess] = field(default_factory=list)


class AutoSpeculator:
    """One for a core, so that what it learns of the model and the machine lasts from call to call."""

    def __init__(self, runner: ModelRunner, max_drafts: int = MAX_DRAFTS) -> None:
        self._runner, self._max_drafts = runner, max_drafts
        self._lookup, self._drafter = PromptLookup(), SelfDrafter()
        self._acceptance = _Acceptance(_SELF_PRIORS, 10, 0.99)
        self._guesses: dict[Request, _Guesses] = {}
        self._costs_by_size: dict[int, StepCosts] = {}  # by the weights' bytes, which `quantize` changes
        self._costs: StepCosts | None = None  # the last model's
        self._steps_to_skip = 0

    def draft(self, step: DraftingStep) -> None:
        requests = [request for request in step.requests if request.tokens_left > 1]
        is_forced = any(request.options.speculate == "self" for request in requests)
        if not requests or not (is_forced or requests[0].scope.traits.adapts):
            return
        if self._steps_to_skip > 0 and len(requests) > 1 and not is_forced:
            self._steps_to_skip -= 1
            return
        model = requests[0].model
        assert isinstance(model, LoadedModel)
        costs = self._costs = self._costs_of(model)
        plain_rate = step.tokens / costs.check(step.tokens)
        cheapest_row = (costs.check(step.tokens + _LOOKAHEAD) - costs.check(step.tokens)) / _LOOKAHEAD
        if not is_forced and cheapest_row * plain_rate > max(NGRAM_PRIORS):
            _note_no_drafts(requests, "the steps had too many rows for drafts to pay")
            return

        self_rate = self._best_self_rate(costs, len(requests), step.tokens)
        drafter = self._drafter_for(model, step, self_rate / plain_rate, is_forced)
        rate = plain_rate if drafter is None else max(self_rate, plain_rate)
        # What drafting by the copy gains for each request, in tokens, after paying for its time.
        self_gain = (rate * costs.check(step.tokens) - step.tokens) / len(requests)
        rows, by_copy = step.tokens, []
        for request in requests:
            guesses = self._guesses.get(request) or self._guesses.setdefault(request, _Guesses())
            guesses.start, guesses.own = len(request.tokens), []
            guesses.ngram = self._look_up(request, min(self._max_drafts, request.tokens_left - 1))
            count, gain = _best_ngram_count(guesses, costs, rows, rate)
            ngram_pays = count > 0 and gain > max(self_gain, _MIN_NGRAM_GAIN * step.tokens)
            if ngram_pays and not is_forced and (count := step.reserve(request, count)):
                drafts = [guess.token for guess in guesses.ngram[:count]]
                if request.matcher is not None:
                    drafts = request.matcher.allowed_of(request.output, drafts)
                request.drafts, request.draft_source = drafts, "ngram"
                rows += len(drafts)
            else:
                by_copy.append(request)
        if drafter is not None and by_copy:
            self._draft_by_copy(drafter, by_copy, step, rows, rate, is_forced)
        elif rows == step.tokens and self_rate < _min_gain_to_copy(model, step) * plain_rate:
            self._steps_to_skip = 2 * len(requests)  # looking for drafts takes time too

    def note_time(self, rows: int, seconds: float) -> None:
        if self._costs is not None:
            self._costs.note(False, rows, seconds)

    def learn(self, request: Request, accepted: int) -> None:
        if (guesses := self._guesses.get(request)) is None:
            return
        new = request.tokens[guesses.start :]
        for guess, is_right in _judged(guesses.ngram, new):
            guesses.ngram_acceptance.note(guess.kind, is_right)
        for guess, is_right in _judged(guesses.own, new):
            self._acceptance.note(guess.kind, is_right)
            self._acceptance.note(_ANY_MARGIN, is_right)
        guesses.ngram, guesses.own = [], []

    def forget(self, request: Request) -> None:
        self._guesses.pop(request, None)
        self._lookup.forget(request)

    def _costs_of(self, model: LoadedModel) -> StepCosts:
        if model.weight_bytes not in self._costs_by_size:
            weights, step_bytes = weights_to_copy(model.decoder), model.step_bytes
            saved = sum(tensor.nbytes for tensor in tensors_in(weights)) - bytes_of_copy(weights)
            share = 1 - saved / (step_bytes.shared + step_bytes.experts)
            self._costs_by_size[model.weight_bytes] = StepCosts(step_bytes, share)
        return self._costs_by_size[model.weight_bytes]

    def _best_self_rate(self, costs: StepCosts, requests: int, tokens: int) -> float:
        """Tokens for a unit of cost, if each request gets the best fixed number of drafts from the copy."""
        chance, draft_cost = self._acceptance.chance(_ANY_MARGIN), costs.draft(requests)
        best, expected = 0.0, float(tokens)
        for count in range(1, self._max_drafts + 1):
            expected += requests * chance**count
            if (rate := expected / (count * draft_cost + costs.check(tokens + count * requests))) < best:
                break
            best = rate
        return best

    def _drafter_for(self, model: LoadedModel, step: DraftingStep, gain: float, is_forced: bool) -> Forward | None:
        """The copy's forward, if there is a copy and it is to draft. `gain` is its rate over that of plain steps."""
        drafter, saving = self._drafter, 1 - 1 / gain
        if self._acceptance.chance(_ANY_MARGIN) < _POOR:
            drafter.drop_if_stale(model)
        forward = drafter.forward(model)
        if forward is None and is_forced:
            drafter.make_copy(model)
            forward = drafter.forward(model)
        if gain < (_min_gain_to_copy(model, step) if forward is None else _MIN_GAIN) and not is_forced:
            self._acceptance.fade()  # so that the copy gets another try
            _note_no_drafts(step.requests, "drafts by a 4-bit copy of the model would not have paid")
            return None
        drafter.note_savings(max(saving, 0))
        if forward is None:
            if not step.has_prompts:  # a first token never waits for the copy
                drafter.work_on_copy(model, saving * max(request.tokens_left for request in step.requests))
            _note_no_drafts(step.requests, drafter.problem)
        return forward

    def _look_up(self, request: Request, count: int) -> list[_Guess]:
        """Each token that is accepted makes the match longer."""
        if (match := self._lookup.match(request, count)) is None:
            return []
        lengths = enumerate(match.following, match.length)
        return [_Guess(token, min(length, len(NGRAM_PRIORS)) - 1) for length, token in lengths]

    def _draft_by_copy(
        self, drafter: Forward, requests: list[Request], step: DraftingStep, rows: int, rate: float, is_forced: bool
    ) -> None:
        """A step of the copy gives each request a draft, and one more for each hint that the copy agrees with.

        A forced request gets at least one draft, even if it does not pay.
        """
        runner, costs = self._runner, self._costs
        assert costs is not None
        room = {request: step.reserve(request, min(self._max_drafts, request.tokens_left - 1)) for request in requests}
        reach = {request: 1.0 for request in requests if room[request] > 0}  # the chance that all drafts are accepted
        if runner.cache.windows or runner.cache.states:
            runner.cache.prepare([Query(request.kv, 1, room[request]) for request in reach])
        while reach and (is_forced or self._is_worth_drafting(costs, list(reach.values()), rows, rate)):
            hints, picks = self._step_of_copy(drafter, costs, {request: room[request] for request in reach})
            for request, own_hints in hints.items():
                for guess in self._agreed(request, own_hints, list(islice(picks, 1 + len(own_hints)))):
                    self._guesses[request].own.append(guess)
                    reach[request] *= self._acceptance.chance(guess.kind)
                    pays = is_forced or reach[request] > rate * (costs.check(rows + 1) - costs.check(rows))
                    # An end token needs no row, since the model's own pick ends the request just the same.
                    is_kept = pays and guess.token >= 0 and guess.token not in request.settings.end_ids
                    if is_kept:
                        request.drafts, request.draft_source = [*request.drafts, guess.token], "self"
                        rows += 1
                    if not is_kept or len(request.drafts) == room[request]:
                        del reach[request]
                        break
            is_forced = False

    def _step_of_copy(
        self, drafter: Forward, costs: StepCosts, room: dict[Request, int]
    ) -> tuple[dict[Request, list[_Guess]], Iterator[tuple[int, float]]]:
        """Each request's hints, and the copy's token and margin before each hint and after the last."""
        began, hints, rows = time.perf_counter(), {}, len(room)
        for request, most in room.items():
            hints[request] = self._hints(request, most - len(request.drafts) - 1, costs, rows)
            request.drafts = request.drafts + [hint.token for hint in hints[request]]
            rows += len(hints[request])
        counts = {request: 1 + len(each) for request, each in hints.items()}
        picks = self._runner.draft(counts, drafter, self._drafter.copy.version)
        if self._runner.has_replayed:
            costs.note(True, rows, time.perf_counter() - began)
        count_bytes_read(room, rows, costs.draft_share)
        for request, each in hints.items():
            del request.drafts[len(request.drafts) - len(each) :]
        return hints, zip(*picks, strict=True)

    def _hints(self, request: Request, most: int, costs: StepCosts, rows: int) -> list[_Guess]:
        """N-gram guesses for the copy to check. Each costs its step a row, and may save it a step."""
        if request.matcher is not None:  # a hint may break the grammar
            return []
        hints, reach = self._look_up(request, min(most, _MAX_HINTS)), 1.0
        for count, hint in enumerate(hints):
            reach *= self._guesses[request].hint_acceptance.chance(hint.kind)
            if reach * costs.draft(1) < max(costs.draft(rows + count + 1) - costs.draft(rows + count), _MIN_ROW_COST):
                return hints[:count]
        return hints

    def _agreed(self, request: Request, hints: list[_Guess], picks: list[tuple[int, float]]) -> list[_Guess]:
        """The copy's tokens, up to the first that is not the hint. The kind of each goes by its margin in logits."""
        agreed = 0
        for hint, is_right in _judged(hints, [token for token, _ in picks]):
            self._guesses[request].hint_acceptance.note(hint.kind, is_right)
            agreed += is_right
        temperature = request.settings.temperature or 1
        return [_Guess(token, bisect(_MARGINS, margin * temperature)) for token, margin in picks[: agreed + 1]]

    def _is_worth_drafting(self, costs: StepCosts, reaches: list[float], rows: int, rate: float) -> bool:
        chance, count, expected = self._acceptance.chance(_ANY_MARGIN), len(reaches), 0.0
        for more in range(1, _LOOKAHEAD + 1):
            expected += sum(reaches) * chance**more
            if expected > rate * (more * costs.draft(count) + costs.check(rows + more * count) - costs.check(rows)):
                return True
        return False


def _min_gain_to_copy(model: LoadedModel, step: DraftingStep) -> float:
    """A lone request gains more than is expected, by hints and by stopping early. A batch or a mixture gains less."""
    return 1.15 if len(step.requests) == 1 and not model.step_bytes.experts else 1.4


def _best_ngram_count(guesses: _Guesses, costs: StepCosts, rows: int, rate: float) -> tuple[int, float]:
    """How many of the guesses to check, and the tokens that this gains after paying for its time."""
    best, best_gain, reach, expected = 0, 0.0, 1.0, 0.0
    for count, guess in enumerate(guesses.ngram, 1):
        reach *= guesses.ngram_acceptance.chance(guess.kind)
        if reach < 0.1:
            break
        expected += reach
        if (gain := expected - rate * (costs.check(rows + count) - costs.check(rows))) > best_gain:
            best, best_gain = count, gain
    return best, best_gain


def _judged(guesses: list[_Guess], new: list[int]) -> list[tuple[_Guess, bool]]:
    """Guesses after a wrong one say nothing."""
    judged = []
    for guess, token in zip(guesses, new, strict=False):
        judged.append((guess, guess.token == token))
        if guess.token != token:
            break
    return judged


def _note_no_drafts(requests: Sequence[Request], reason: str) -> None:
    for scope in {request.scope for request in requests}:
        scope.note_no_drafts(reason)

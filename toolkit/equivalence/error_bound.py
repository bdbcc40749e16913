"""How far a run's numbers are from float32's, and which of its tokens flipped."""

import math
from collections.abc import Callable, Sequence
from itertools import permutations, zip_longest

import torch
from torch import Tensor

from graphswitch.ops.runtime.tolerance import summing_error
from graphswitch.ops.sampling import gumbel_noise

from .baseline import Numbers, run_stock
from .measures import centred, nan_as_inf, rms
from .result import Flip, ModeResult
from .runs import Row

OVER_STOCK = 4
"""This many times stock's RMS error in its worst step is allowed, since sound runs differ by chance."""


class ErrorBound:
    """The float32 model's and stock's numbers for the tokens that the leader picked."""

    def __init__(self, rows: Sequence[Row], decode: Callable[[list[int]], str]) -> None:
        self._rows = rows
        self._decode = decode
        self._exact = [_stock(row, torch.float32) for row in rows]
        self.exact_logits = [exact.logits for exact in self._exact]
        stock = []
        self._yardsticks = []  # the runs whose distance from float32's is what rounding accounts for
        for row, exact in zip(rows, self._exact, strict=True):
            if row.numbers().cached.dtype == torch.float32:
                # Stock's run is the float32 run, so its rounding shows only against a float64 one.
                stock.append(exact)
                self._yardsticks.append(_stock(row, torch.float64))
            else:
                stock.append(_stock(row, None))
                self._yardsticks.append(stock[-1])
        self.stock = self._errors(stock)
        self.stock.verdict = "baseline"
        self._rounding = self._errors(self._yardsticks)
        self._floors = [
            summing_error(row.hidden * len(exact.cached), float(rms(exact.logits).max()))
            for row, exact in zip(rows, self._exact, strict=True)
        ]
        self.allowed = max(OVER_STOCK * (self._rounding.rms_error or 0), *self._floors)
        if all(row.is_plain for row in rows):
            for index, each in enumerate(stock):
                logits = list(each.logits)
                self._add_picks(self.stock, index, each.logits.argmax(1).tolist(), logits, logits)

    def measure(self, rows: Sequence[Row]) -> ModeResult:
        result = self._errors([row.numbers() for row in rows])
        for index, row in enumerate(rows):
            self._add_picks(result, index, row.picks, row.logits, row.scores)
        return result

    def first_wrong_layer(self, result: ModeResult) -> int | None:
        """A layer's mistake shows in the next one's keys and values, so this is the last that may be sound."""
        for layer, (ours, stock) in enumerate(zip(result.heat, self._rounding.heat, strict=True)):
            if max(ours) > max(OVER_STOCK * max(stock), summing_error(2**14, 1)):
                return max(layer - 1, 0)
        return None

    def _errors(self, numbers: Sequence[Numbers]) -> ModeResult:
        pairs = list(zip(numbers, self._exact, strict=True))
        errors = [nan_as_inf(ours.logits - exact.logits) for ours, exact in pairs]
        result = ModeResult(
            "within rounding",
            max_error=max(float(each.abs().max()) for each in errors),
            rms_error=max(float(rms(centred(each)).max()) for each in errors),
        )
        # The heat map has the worst of the rows, which may differ in their numbers of layers and steps.
        maps = [_heat(ours, exact).tolist() for ours, exact in pairs]
        layers = zip_longest(*(each[:-1] for each in maps), fillvalue=[])
        logits = [each[-1] for each in maps]
        for by_row in (*layers, logits):
            result.heat.append([max(step) for step in zip_longest(*by_row, fillvalue=0.0)])
        return result

    def _add_picks(
        self, result: ModeResult, index: int, picks: list[int], logits: list[Tensor], scores: list[Tensor]
    ) -> None:
        leader = self._rows[index]
        picks = picks[: len(leader.picks)]
        result.texts.append(self._decode(picks))
        # A tie is near if stock's own error on each of the two logits could turn it.
        stock_error = centred(self._yardsticks[index].logits - self._exact[index].logits)
        noise = stock_error.abs().amax(1).clamp(min=self._floors[index])
        for step, (expected, picked) in enumerate(zip(leader.picks, picks, strict=True)):
            if picked != expected:
                margin = _margin(leader, step, (expected, picked), logits[step], scores[step])
                near_tie = margin <= 2 * float(noise[step])
                result.flips.append(Flip(index, step, expected, picked, margin, near_tie))


def _stock(row: Row, dtype: torch.dtype | None) -> Numbers:
    is_scaled = row.rope_scales_from is not None and len(row.request.tokens) > row.rope_scales_from
    return run_stock(
        row.model,
        row.request.tokens,
        len(row.logits),
        dtype,
        is_scaled=is_scaled,
        recomputes_past=row.recomputes_past,
        prompt=row.prompt,
    )


def _heat(ours: Numbers, exact: Numbers) -> Tensor:
    """Relative errors [layers + 1, steps]. The first step stands for the whole prompt."""
    steps = len(exact.logits)
    cached = rms(ours.cached.float() - exact.cached) / rms(exact.cached).clamp(min=1e-30)
    prompt = cached.shape[1] - steps + 1
    by_step = torch.cat([cached[:, :prompt].amax(1, keepdim=True), cached[:, prompt:]], dim=1)
    logits = rms(centred(ours.logits - exact.logits)) / rms(exact.logits).clamp(min=1e-30)
    return nan_as_inf(torch.cat([by_step, logits[None]]))


def _is_at_the_cut_off(token: int, *scores: Tensor) -> bool:
    """Whether the token is the lowest that one run's filter kept, and the other's dropped it."""
    return any(
        kept[token] == kept.nan_to_num(neginf=math.inf).min() and dropped[token] == -math.inf
        for kept, dropped in permutations(scores)
    )


def _margin(leader: Row, step: int, tokens: tuple[int, int], logits: Tensor, ours: Tensor) -> float:
    """The gap between two tokens in the leader's scores, with the draw's noise.

    If the leader's top-k or top-p had filtered one of them out, it is the gap in the mode's own scores. But where one
    run's filter only just kept a token and the other's dropped it, it is the most that any gap in logits differs by.
    """
    request = leader.request
    if not all(0 <= token < len(ours) for token in tokens):
        return math.inf
    pair, temperature = torch.tensor(tokens), request.settings.temperature
    moved = logits - leader.logits[step]
    spread = float(moved.max() - moved.min())
    if spread > 0 and any(_is_at_the_cut_off(token, leader.scores[step], ours) for token in tokens):
        return spread
    noise = gumbel_noise(torch.tensor([request.seed]), torch.tensor([request.prompt_len + step]), pair)[0]
    for scores in (leader.scores[step], ours):
        first, second = (scores[pair] + noise) * temperature if temperature > 0 else scores[pair]
        if math.isfinite(margin := abs(float(first - second))):
            return margin
    return math.inf

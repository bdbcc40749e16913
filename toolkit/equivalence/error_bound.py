"""How far a run's numbers are from float32's, and which of its tokens flipped."""

import math
from collections.abc import Callable, Sequence
from itertools import permutations, zip_longest

import torch
from torch import Tensor

from graphswitch.ops.runtime.tolerance import summing_error
from graphswitch.ops.sampling import gumbel_noise

from .baseline import Numbers, run_stock
from .result import Flip, ModeResult
from .runs import Row

OVER_STOCK = 4  # times stock's RMS error in its worst step is allowed, since sound runs differ by chance


class ErrorBound:
    """The float32 model's and stock's numbers for the tokens that the leader picked."""

    def __init__(self, rows: Sequence[Row], decode: Callable[[list[int]], str]) -> None:
        self._rows, self._decode = rows, decode
        self._exact = [_stock(row, torch.float32) for row in rows]
        self.exact_logits = [exact.logits for exact in self._exact]
        is_float32 = [row.numbers().cached.dtype == torch.float32 for row in rows]
        stock = [
            exact if same else _stock(row, None) for row, exact, same in zip(rows, self._exact, is_float32, strict=True)
        ]
        self.stock = self._errors(stock)
        self.stock.verdict = "baseline"
        # A float32 model's stock run is the float32 run, so its rounding shows only against a float64 one.
        self._others = [
            _stock(row, torch.float64) if same else each
            for row, each, same in zip(rows, stock, is_float32, strict=True)
        ]
        self._rounding = self._errors(self._others)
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
        wrong = [(ours.logits - exact.logits).nan_to_num(math.inf, math.inf, math.inf) for ours, exact in pairs]
        worst = max(float(rms(centred(each)).max()) for each in wrong)
        result = ModeResult("within rounding", max(float(each.abs().max()) for each in wrong), worst)
        maps = [_heat(ours, exact).tolist() for ours, exact in pairs]
        layers = zip_longest(*(each[:-1] for each in maps), fillvalue=[])
        for by_row in (*layers, [each[-1] for each in maps]):
            result.heat.append([max(step) for step in zip_longest(*by_row, fillvalue=0.0)])
        return result

    def _add_picks(
        self, result: ModeResult, index: int, picks: list[int], logits: list[Tensor], scores: list[Tensor]
    ) -> None:
        leader = self._rows[index]
        picks = picks[: len(leader.picks)]
        result.texts.append(self._decode(picks))
        # A tie is near if stock's own error on each of the two logits could turn it.
        stock_error = centred(self._others[index].logits - self._exact[index].logits)
        noise = stock_error.abs().amax(1).clamp(min=self._floors[index])
        for step, (expected, picked) in enumerate(zip(leader.picks, picks, strict=True)):
            if picked != expected:
                margin = _margin(leader, step, (expected, picked), logits[step], scores[step])
                result.flips.append(Flip(index, step, expected, picked, margin, margin <= 2 * float(noise[step])))


def _stock(row: Row, dtype: torch.dtype | None) -> Numbers:
    is_scaled = row.stretches_from is not None and len(row.request.tokens) > row.stretches_from
    how = is_scaled, row.recomputes_past, row.prompt
    return run_stock(row.model, row.request.tokens, len(row.logits), dtype, *how)


def rms(values: Tensor) -> Tensor:
    return values.double().square().mean(-1).sqrt()


def centred(errors: Tensor) -> Tensor:
    """An error that all of a step's logits share changes no probability, and varies too much by chance to judge by."""
    return (errors - errors.mean(-1, keepdim=True)).nan_to_num(math.inf, math.inf, -math.inf)


def _heat(ours: Numbers, exact: Numbers) -> Tensor:
    """Relative errors [layers + 1, steps]. The first step stands for the whole prompt."""
    steps = len(exact.logits)
    cached = rms(ours.cached.float() - exact.cached) / rms(exact.cached).clamp(min=1e-30)
    prompt = cached.shape[1] - steps + 1
    by_step = torch.cat([cached[:, :prompt].amax(1, keepdim=True), cached[:, prompt:]], dim=1)
    logits = rms(centred(ours.logits - exact.logits)) / rms(exact.logits).clamp(min=1e-30)
    return torch.cat([by_step, logits[None]]).nan_to_num(math.inf, math.inf)


def _margin(leader: Row, step: int, tokens: tuple[int, int], logits: Tensor, ours: Tensor) -> float:
    """The gap between two tokens in the leader's scores, with the draw's noise.

    If the leader's had cut one of them off, it is the gap in the mode's own scores. But where a cut-off fell just
    before one of them in one run and just after it in the other, it is the most that a gap in logits differs by.
    """
    request = leader.request
    if not all(0 <= token < len(ours) for token in tokens):
        return math.inf
    pair, temperature = torch.tensor(tokens), request.settings.temperature
    moved = logits - leader.logits[step]
    if (spread := float(moved.max() - moved.min())) > 0 and any(
        kept[token] == kept.nan_to_num(neginf=math.inf).min() and cut[token] == -math.inf
        for kept, cut in permutations((leader.scores[step], ours))
        for token in tokens
    ):
        return spread
    noise = gumbel_noise(torch.tensor([request.seed]), torch.tensor([request.prompt_len + step]), pair)[0]
    for scores in (leader.scores[step], ours):
        first, second = (scores[pair] + noise) * temperature if temperature > 0 else scores[pair]
        if math.isfinite(margin := abs(float(first - second))):
            return margin
    return math.inf

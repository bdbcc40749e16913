"""From logits to a token: temperature and truncation, then a draw."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .penalties import check_vocabulary
from .runtime.draw import Draw, draw_per_row
from .runtime.registry import op

_LOW_32 = 0xFFFFFFFF
_MAX_MARGIN = 16


@op(
    shapes={
        "logits": "float[rows, vocab]",
        "temperature": "float32[rows]",
        "top_k": "int64[rows]",
        "top_p": "float32[rows]",
        "min_p": "float32[rows]",
    },
    exact=True,
    invariant_over="rows",
)
def filter_logits(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Divide by temperature, then set to -inf what top-k, top-p and min-p drop, in that order. Gives float32.

    A token stays while fewer than top_k tokens beat it, while those that beat it hold less than top_p of the
    probability, and while it is at least min_p times as likely as the best. So ties stay or go together, and
    the best always stays. top_k 0, top_p 1 and min_p 0 are off. A greedy row (temperature 0) is only copied,
    and a row with no finite maximum is only divided.
    """
    sampled = temperature[:, None] > 0
    scores = logits.float() / temperature[:, None].where(sampled, 1)
    ranked = scores.sort(descending=True).values
    best, vocab = ranked[:, :1], scores.shape[1]
    top_k_edge = ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=vocab), vocab)[:, None] - 1)
    probability = ranked.where(ranked >= top_k_edge, -torch.inf).double().softmax(-1)
    in_nucleus = (probability.cumsum(-1) - probability < top_p[:, None]) | (top_p[:, None] >= 1)
    top_p_edge = ranked.gather(1, (in_nucleus.sum(1, keepdim=True) - 1).clamp(min=0))
    below_min_p = (scores - best).double().exp() < min_p[:, None].clamp(max=1)
    dropped = (scores < top_k_edge) | (scores < top_p_edge) | below_min_p
    return scores.masked_fill(dropped & sampled & best.isfinite(), -torch.inf)


def _nudged_thresholds(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A token within float32 rounding of the top-p or min-p edge may land on either side."""
    top_p = arguments["top_p"]
    for factor in (1 - 1e-5, 1 + 1e-5):
        yield arguments | {
            "top_p": top_p.where(top_p >= 1, top_p * factor),
            "min_p": arguments["min_p"] / factor,
        }


filter_logits.near_ties = _nudged_thresholds
filter_logits.check(check_vocabulary)


_DRAW_SHAPES = {
    "scores": "float[rows, vocab]",
    "temperature": "float32[rows]",
    "seeds": "int64[rows]",
    "positions": "int64[rows]",
}


@op(shapes=_DRAW_SHAPES, exact=True, invariant_over="rows")
def sample_tokens(scores: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draw from softmax(scores) for rows with a temperature above 0, and take the first maximum for the rest.

    The draw is the maximum of score plus Gumbel noise. A token's noise is a hash of (seed, position, token), so
    there is no generator state, and other rows have no effect. A sampled row with no finite maximum gives -1.
    """
    noise = gumbel_noise(seeds, positions, torch.arange(scores.shape[1], device=scores.device))
    best = scores.amax(-1, keepdim=True).double()
    drawn = (scores.double() - best + noise).argmax(-1).where(best[:, 0].isfinite(), -1)
    return torch.where(temperature > 0, drawn, scores.argmax(-1))


@op(shapes=_DRAW_SHAPES, invariant_over="rows")
def sample_with_margins(scores: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens of `sample_tokens`, and by how much each beat the next best, noise included, up to 16.

    The margins are float32. A row with no finite maximum has 0.
    """
    noise = gumbel_noise(seeds, positions, torch.arange(scores.shape[1], device=scores.device))
    noisy = scores.double() + noise.where(temperature[:, None] > 0, 0)
    best_two = functional.pad(noisy, (0, 1), value=-torch.inf).topk(2).values
    margins = (best_two[:, 0] - best_two[:, 1]).clamp(max=_MAX_MARGIN).where(scores.amax(-1).isfinite(), 0)
    return sample_tokens.definition(scores, temperature, seeds, positions), margins.float()


def gumbel_noise(seeds: Tensor, positions: Tensor, token: Tensor) -> Tensor:
    """In float64, as [rows, tokens]."""
    low, high = seeds & _LOW_32, (seeds >> 32) & _LOW_32
    first = _mix(low ^ _mix(high ^ _mix(positions & _LOW_32)))
    second = _mix((high + _mix((low + (positions & _LOW_32) + 1) & _LOW_32)) & _LOW_32)
    bits = _mix((_mix(token ^ first[:, None]) + second[:, None]) & _LOW_32)
    return -torch.log(-torch.log1p(-(bits.double() + 0.5) / 2**32))


def _mix(x: Tensor) -> Tensor:
    """A 32-bit xorshift-multiply hash. Its multipliers are below 2^31, so int64 never overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32
    return x ^ (x >> 15)


sample_tokens.check(check_vocabulary)
sample_with_margins.check(check_vocabulary)


def _draw_logits(draw: Draw) -> Tensor:
    rows, vocab = draw.size(0, 4), draw.size(1, draw.choice([20, 300, 9000]))
    logits = draw.floats(rows, vocab, scale=draw.choice([3, 0.1, 10]))
    if draw.flag():
        logits = logits.round()
    rarity, special = draw.choice([(1, 0), (2, -torch.inf), (vocab, torch.inf), (vocab, torch.nan)])
    return draw.place(logits.masked_fill(draw.integers(rows, vocab, low=0, end=rarity + 1) == 0, special))


@filter_logits.inputs
def _filter_inputs(draw: Draw) -> dict[str, Any]:
    logits = _draw_logits(draw)
    return {
        "logits": logits,
        "temperature": draw_per_row(draw, len(logits), [1, 0.7, 2.5, 1e-8, 0]),
        "top_k": draw_per_row(draw, len(logits), [0, 1, 3, 50, 1000, 10**6], dtype=torch.int64),
        "top_p": draw_per_row(draw, len(logits), [0.95, 1, 0.5, 0.1, 1e-9, 0]),
        "min_p": draw_per_row(draw, len(logits), [0, 0, 0.01, 0.3, 1]),
    }


@sample_with_margins.inputs
@sample_tokens.inputs
def _sample_inputs(draw: Draw) -> dict[str, Any]:
    scores = _draw_logits(draw)
    return {
        "scores": scores,
        "temperature": draw_per_row(draw, len(scores), [1, 0]),
        "seeds": draw.integers(len(scores), low=-(2**62), end=2**62),
        "positions": draw.integers(len(scores), low=0, end=10_000),
    }

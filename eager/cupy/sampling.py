import torch
from torch import Tensor

from .launch import SLICE, launch, slices_of, threads_for


def filter_logits(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    grid, threads = slices_of(logits), threads_for(min(logits.shape[1], SLICE))
    out, candidates = (logits.new_empty(logits.shape, dtype=torch.float32) for _ in range(2))
    maxima, notes = out.new_empty(len(out), grid[1] * threads), top_k.new_empty(len(out), 4)
    settings = temperature, top_k, top_p, min_p
    launch("sampling", "divide_logits", grid, threads, out, maxima, notes, logits, temperature)
    launch("sampling", "gather_candidates", grid, threads, candidates, notes, maxima, out, *settings)
    launch("sampling", "truncate_scores", grid, threads, out, candidates, notes, *settings)
    return out


def sample_tokens(scores: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows, slices = slices_of(scores)
    out, nominees = seeds.new_empty(rows), seeds.new_empty(rows, slices, 2)
    inputs = scores, temperature, seeds, positions
    launch("sampling", "nominate_tokens", (rows, slices), threads_for(min(scores.shape[1], SLICE)), nominees, *inputs)
    launch("sampling", "elect_tokens", (rows,), threads_for(slices), out, nominees, *inputs)
    return out

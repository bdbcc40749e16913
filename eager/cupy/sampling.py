import torch
from torch import Tensor

from .launch import SLICE, launch, slices_of, threads_for


def filter_logits(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    grid, threads = slices_of(logits), threads_for(min(logits.shape[1], SLICE))
    out, candidates = (logits.new_empty(logits.shape, dtype=torch.float32) for _ in range(2))
    maxima = out.new_empty(len(out), grid[1] * threads)  # the best score that each thread has seen
    stats = top_k.new_empty(len(out), 4)  # see Statistic in sampling.cu
    settings = temperature, top_k, top_p, min_p
    launch("sampling", "divide_logits", grid, threads, out, maxima, stats, logits, temperature)
    launch("sampling", "gather_candidates", grid, threads, candidates, stats, maxima, out, *settings)
    launch("sampling", "truncate_scores", grid, threads, out, candidates, stats, *settings)
    return out


def sample_tokens(scores: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows, slices = slices_of(scores)
    out = seeds.new_empty(rows)
    winners = seeds.new_empty(rows, slices, 2)  # each slice's best token and its drawn one
    inputs = scores, temperature, seeds, positions
    launch("sampling", "sample_slices", (rows, slices), threads_for(min(scores.shape[1], SLICE)), winners, *inputs)
    launch("sampling", "sample_rows", (rows,), threads_for(slices), out, winners, *inputs)
    return out

import torch
from torch import Tensor

from .launch import SLICE, launch, slices_of, threads_for


def filter_logits(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out, spare = (logits.new_empty(rows, vocab, dtype=torch.float32) for _ in range(2))
    launch("sampling", "divide_logits", slices_of(logits), threads_for(min(vocab, SLICE)), out, logits, temperature)
    launch("sampling", "truncate_scores", (rows,), threads_for(vocab), out, spare, temperature, top_k, top_p, min_p)
    return out


def sample_tokens(scores: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows, slices = slices_of(scores)
    out, nominees = seeds.new_empty(rows), seeds.new_empty(rows, slices, 2)
    inputs = scores, temperature, seeds, positions
    launch("sampling", "nominate_tokens", (rows, slices), threads_for(min(scores.shape[1], SLICE)), nominees, *inputs)
    launch("sampling", "elect_tokens", (rows,), threads_for(slices), out, nominees, *inputs)
    return out

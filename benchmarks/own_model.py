"""A GPT in plain PyTorch, as its author would write it, in each mode and under torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from command_line import run_parts
from tables import print_against
from timing import seconds_of, time_settled
from torch import Tensor, nn
from torch.nn import functional

import graphswitch as gs

PROMPT, TOKENS, CONTEXT = 32, 128, 512
Cache = list[tuple[Tensor, Tensor]]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, grows: bool) -> None:
        super().__init__()
        self.heads, self.grows = heads, grows
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, start: int, past: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        rows, count, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(rows, count, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        if self.grows:
            past = k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        else:
            past[0][:, :, start : start + count], past[1][:, :, start : start + count] = k, v
            k, v = past[0][:, :, : start + count], past[1][:, :, : start + count]
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=count > 1)
        x = x + self.out(y.transpose(1, 2).reshape(rows, count, width))
        return x + self.mlp(self.norm2(x)), past


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, vocab: int, grows: bool) -> None:
        super().__init__()
        self.shape = 1, width // 64, 0 if grows else CONTEXT, 64
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width, width // 64, grows) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab, bias=False)

    def forward(self, ids: Tensor, start: int, cache: Cache) -> tuple[Tensor, Cache]:
        x = self.tokens(ids) + self.positions(torch.arange(start, start + ids.shape[1]))
        kept = []
        for block, past in zip(self.blocks, cache, strict=True):
            x, past = block(x, start, past)
            kept.append(past)
        return self.head(self.norm(x[:, -1])), kept


@torch.no_grad()
def generate(model: Any) -> list[int]:
    ids, start, new = torch.arange(PROMPT)[None], 0, []
    cache = [(torch.zeros(model.shape), torch.zeros(model.shape)) for _ in model.blocks]
    for _ in range(TOKENS):
        logits, cache = model(ids, start, cache)
        start, ids = start + ids.shape[1], logits.argmax(-1, keepdim=True)
        new.append(int(ids))
    return new


def compare(name: str, rounds: int, **sizes: int) -> None:
    for grows in (False, True):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = Gpt(**sizes, grows=grows).eval()
        runs: dict[str, Callable[[], list[int]]] = {
            mode: partial(gs.inference(mode=mode, strict=True)(generate), model)
            for mode in ("graph", "replay", "eager", "stock")
        }
        runs["torch.compile"] = partial(generate, torch.compile(model))
        print("First calls, s:", ", ".join(f"{label} {seconds_of(run):.1f}" for label, run in runs.items()))
        assert all(run() == runs["stock"]() for run in runs.values())
        cache = "grows by cat" if grows else "is written in place"
        print_against(f"{name}, {TOKENS} tokens, a cache that {cache}", time_settled(runs, rounds), "graph")


def small(rounds: int) -> None:
    compare("11M weights", rounds, layers=6, width=384, vocab=256)


def large(rounds: int) -> None:
    compare("163M weights", rounds, layers=12, width=768, vocab=50_257)


if __name__ == "__main__":
    run_parts(__doc__, small, large)
